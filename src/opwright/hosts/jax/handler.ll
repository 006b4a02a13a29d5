; From an XLA FFI call frame to a plan's host entry. handler.py fills in where each field is.
; The one attribute is an array of words: the plan's key, its units, whether errors are deferred, and its scalars.

%DLTensor = type { ptr, i64, i32, i32, ptr, ptr, i64 } ; data, device, rank, dtype, shape, strides, byte offset

@buckets = global [$buckets x ptr] zeroinitializer
@old = private constant [85 x i8] c"opwright RuntimeError: this version of XLA has call frames that opwright cannot read\00"
@unknown = private constant [162 x i8] c"opwright RuntimeError: this process has not lowered an op that the program calls. Trace the function here; a compiled program cannot be moved to another process.\00"
@unfit = private constant [134 x i8] c"opwright ValueError: the buffers do not have the shapes and alignment for which the op was lowered, or a mutated one overlaps another\00"
@unlaunched = private constant [66 x i8] c"opwright RuntimeError: the CUDA driver refused to launch a kernel\00"

declare i32 @memcmp(ptr, ptr, i64)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)

; The targets. XLA may replay the second from a CUDA graph; the third must be called each time to report its errors.
define ptr @opwright(ptr %call) {
  ; XLA's threads flush subnormal numbers to zero, and our pool's threads would inherit that for good.
  %theirs = alloca [8 x i64]
  call i32 @fegetenv(ptr %theirs)
  call i32 @fesetenv(ptr inttoptr (i64 -1 to ptr)) ; FE_DFL_ENV
  %error = call ptr @handle(ptr %call, i1 false, i32 0)
  call i32 @fesetenv(ptr %theirs)
  ret ptr %error
}

define ptr @opwright_cuda(ptr %call) {
  %error = call ptr @handle(ptr %call, i1 true, i32 1)
  ret ptr %error
}

define ptr @opwright_cuda_checked(ptr %call) {
  %error = call ptr @handle(ptr %call, i1 true, i32 0)
  ret ptr %error
}

define void @publish(ptr %bucket, ptr %entry) {
  store atomic ptr %entry, ptr %bucket release, align 8
  ret void
}

define internal ptr @at(ptr %words, i64 %index) {
  %at = getelementptr i64, ptr %words, i64 %index
  ret ptr %at
}

define internal ptr @pointer(ptr %words, i64 %index) {
  %at = getelementptr i64, ptr %words, i64 %index
  %value = load ptr, ptr %at
  ret ptr %value
}

define internal i64 @number(ptr %words, i64 %index) {
  %at = getelementptr i64, ptr %words, i64 %index
  %value = load i64, ptr %at
  ret i64 %value
}

; Whether one of XLA's structures, which start with their size, reaches as far as a field.
define internal i1 @has(ptr %structure, i64 %index) {
  %size = load i64, ptr %structure
  %offset = shl i64 %index, 3
  %has = icmp ugt i64 %size, %offset
  ret i1 %has
}

define internal ptr @handle(ptr %call, i1 %is_gpu, i32 %traits) {
start:
  %extension = call ptr @pointer(ptr %call, i64 $CallFrame_extension_start)
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %execute, label %extended
extended:
  %type.at = call ptr @at(ptr %extension, i64 $Metadata_Extension_extension_base_type)
  %type = load i32, ptr %type.at
  %is_query = icmp eq i32 %type, 1
  br i1 %is_query, label %query, label %execute
query:
  %metadata = call ptr @pointer(ptr %extension, i64 $Metadata_Extension_metadata)
  %has_traits = call i1 @has(ptr %metadata, i64 $Metadata_traits)
  br i1 %has_traits, label %describe, label %report
describe:
  %version.at = call ptr @at(ptr %metadata, i64 $Metadata_api_version)
  store { i64, ptr, i32, i32 } { i64 24, ptr null, i32 $MAJOR, i32 $MINOR }, ptr %version.at
  %traits.at = call ptr @at(ptr %metadata, i64 $Metadata_traits)
  store i32 %traits, ptr %traits.at
  ret ptr null
execute:
  %problem = call ptr @find(ptr %call, i1 %is_gpu)
  %is_fine = icmp eq ptr %problem, null
  br i1 %is_fine, label %done, label %report
done:
  ret ptr null
report:
  %message = phi ptr [ @old, %query ], [ %problem, %execute ]
  %request = alloca { i64, ptr, ptr, i32 }
  store { i64, ptr, ptr, i32 } { i64 28, ptr null, ptr null, i32 9 }, ptr %request ; FAILED_PRECONDITION
  %message.at = call ptr @at(ptr %request, i64 $Error_Create_Args_message)
  store ptr %message, ptr %message.at
  %api = call ptr @pointer(ptr %call, i64 $CallFrame_api)
  %create = call ptr @pointer(ptr %api, i64 $Api_XLA_FFI_Error_Create)
  %error = call ptr %create(ptr %request)
  ret ptr %error
}

; Asks XLA for the stream or the device's number, whose requests have one layout. They cannot fail on a GPU.
define internal i64 @ask(ptr %call, i64 %function) {
  %request = alloca [4 x i64]
  store [4 x i64] [i64 32, i64 0, i64 0, i64 0], ptr %request
  %context = call ptr @pointer(ptr %call, i64 $CallFrame_ctx)
  %context.at = call ptr @at(ptr %request, i64 $Stream_Get_Args_ctx)
  store ptr %context, ptr %context.at
  %api = call ptr @pointer(ptr %call, i64 $CallFrame_api)
  %get = call ptr @pointer(ptr %api, i64 %function)
  call ptr %get(ptr %request)
  %answer = call i64 @number(ptr %request, i64 $Stream_Get_Args_stream)
  ret i64 %answer
}

; This and the next return a message, or null if all went well.
define internal ptr @find(ptr %call, i1 %is_gpu) {
start:
  %api = call ptr @pointer(ptr %call, i64 $CallFrame_api)
  %has_functions = call i1 @has(ptr %api, i64 $Api_XLA_FFI_DeviceOrdinal_Get)
  %has_attributes = call i1 @has(ptr %call, i64 $CallFrame_attrs)
  %is_readable = and i1 %has_functions, %has_attributes
  br i1 %is_readable, label %readable, label %unreadable
unreadable:
  ret ptr @old
readable:
  %attributes = call ptr @at(ptr %call, i64 $CallFrame_attrs)
  %list = call ptr @pointer(ptr %attributes, i64 $Attrs_attrs)
  %array = load ptr, ptr %list
  %words = call ptr @pointer(ptr %array, i64 $Array_data)
  br i1 %is_gpu, label %gpu, label %placed
gpu:
  %asked_ordinal = call i64 @ask(ptr %call, i64 $Api_XLA_FFI_DeviceOrdinal_Get)
  %asked_stream = call i64 @ask(ptr %call, i64 $Api_XLA_FFI_Stream_Get)
  br label %placed
placed:
  %ordinal = phi i64 [ 0, %readable ], [ %asked_ordinal, %gpu ]
  %stream = phi i64 [ 0, %readable ], [ %asked_stream, %gpu ]
  %plan_key = load i64, ptr %words
  %key = add i64 %plan_key, %ordinal
  %index = urem i64 %key, $buckets
  %bucket = call ptr @at(ptr @buckets, i64 %index)
  %first = load atomic ptr, ptr %bucket acquire, align 8
  br label %search
search:
  %entry = phi ptr [ %first, %placed ], [ %next, %compare ]
  %is_end = icmp eq ptr %entry, null
  br i1 %is_end, label %missing, label %compare
missing:
  ret ptr @unknown
compare:
  %next = call ptr @pointer(ptr %entry, i64 $Entry_next)
  %own_key = call i64 @number(ptr %entry, i64 $Entry_key)
  %is_same = icmp eq i64 %own_key, %key
  br i1 %is_same, label %found, label %search
found:
  %problem = call ptr @execute(ptr %call, ptr %entry, ptr %words, i64 %stream)
  ret ptr %problem
}

define internal ptr @execute(ptr %call, ptr %entry, ptr %words, i64 %stream) {
start:
  %record = call ptr @pointer(ptr %entry, i64 $Entry_record)
  %units = call i64 @number(ptr %words, i64 1)
  %deferral = call i64 @number(ptr %words, i64 2)
  %scalars = call ptr @at(ptr %words, i64 3)
  %defers = icmp ne i64 %deferral, 0
  %status = call ptr @pointer(ptr %entry, i64 $Entry_word)
  %first_site = call i64 @number(ptr %entry, i64 $Entry_first_site)
  %site_count = call i64 @number(ptr %entry, i64 $Entry_site_count)
  %messages = call ptr @pointer(ptr %entry, i64 $Entry_messages)
  %drain = call ptr @pointer(ptr %entry, i64 $Entry_drain)
  %reported = load volatile i64, ptr %status
  %earlier_site = sub i64 %reported, %first_site
  %failed_earlier = icmp ult i64 %earlier_site, %site_count
  %is_gpu = icmp ne ptr %drain, null
  %may_report = select i1 %defers, i1 false, i1 %is_gpu
  %reports = and i1 %failed_earlier, %may_report
  br i1 %reports, label %late, label %read
late: ; after the rest of the failed kernel, which would report it again
  call i32 %drain(i64 %stream)
  store volatile i64 0, ptr %status
  %late_message = call ptr @pointer(ptr %messages, i64 %earlier_site)
  ret ptr %late_message
read:
  %args = call ptr @at(ptr %call, i64 $CallFrame_args)
  %input_count = call i64 @number(ptr %args, i64 $Args_size)
  %input_buffers = call ptr @pointer(ptr %args, i64 $Args_args)
  %inputs = alloca %DLTensor, i64 %input_count
  %input_shapes = alloca [$max_rank x i64], i64 %input_count
  %input_strides = alloca [$max_rank x i64], i64 %input_count
  %codes = call ptr @pointer(ptr %entry, i64 $Entry_codes)
  %device = call i64 @number(ptr %record, i64 $Record_device)
  call i64 @read(ptr %input_buffers, i64 %input_count, ptr %codes, i64 %device, ptr %inputs, ptr %input_shapes, ptr %input_strides)
  %rets = call ptr @at(ptr %call, i64 $CallFrame_rets)
  %output_count = call i64 @number(ptr %rets, i64 $Rets_size)
  %output_buffers = call ptr @pointer(ptr %rets, i64 $Rets_rets)
  %outputs = alloca %DLTensor, i64 %output_count
  %output_shapes = alloca [$max_rank x i64], i64 %output_count
  %output_strides = alloca [$max_rank x i64], i64 %output_count
  %any_codes = alloca i64, i64 %output_count
  %address_bits = call i64 @read(ptr %output_buffers, i64 %output_count, ptr %any_codes, i64 %device, ptr %outputs, ptr %output_shapes, ptr %output_strides)
  %frame_words = call i64 @number(ptr %record, i64 $Record_frame_words)
  %frame = alloca i64, i64 %frame_words
  %measure = call ptr @pointer(ptr %record, i64 $Record_measure)
  %misfit = call i64 %measure(ptr %inputs, ptr %scalars, i64 %device, i64 %units, i64 0, ptr %frame)
  %misalignment = and i64 %address_bits, 15
  %either = or i64 %misfit, %misalignment
  %fits = icmp eq i64 %either, 0
  br i1 %fits, label %compare, label %refuse
compare:
  %sizes = call ptr @at(ptr %frame, i64 1)
  %size_bytes = call i64 @number(ptr %record, i64 $Record_size_bytes)
  %difference = call i32 @memcmp(ptr %sizes, ptr %output_shapes, i64 %size_bytes)
  %agree = icmp eq i32 %difference, 0
  br i1 %agree, label %launch, label %refuse
refuse:
  ret ptr @unfit
launch:
  %run = call ptr @pointer(ptr %record, i64 $Record_run)
  %code = call i64 %run(ptr %frame, ptr %outputs, ptr %record, i64 %stream)
  %site = sub i64 %code, 1
  %has_failed = icmp sgt i64 %code, 0
  br i1 %has_failed, label %failed, label %launched
launched:
  %is_fine = icmp eq i64 %code, 0
  %outcome = select i1 %is_fine, ptr null, ptr @unlaunched
  ret ptr %outcome
failed:
  br i1 %defers, label %defer, label %report
defer:
  %number = add i64 %first_site, %site
  store volatile i64 %number, ptr %status
  ret ptr null
report:
  %message = call ptr @pointer(ptr %messages, i64 %site)
  ret ptr %message
}

; Makes DLTensors of XLA's contiguous buffers, and puts their shapes end to end. Returns the union of their addresses' bits.
define internal i64 @read(ptr %buffers, i64 %count, ptr %codes, i64 %device, ptr %tensors, ptr %shapes, ptr %all_strides) {
start:
  br label %loop
loop:
  %index = phi i64 [ 0, %start ], [ %next, %axes ]
  %used = phi i64 [ 0, %start ], [ %now_used, %axes ]
  %bits = phi i64 [ 0, %start ], [ %more_bits, %axes ]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %fill, label %done
fill:
  %buffer = call ptr @pointer(ptr %buffers, i64 %index)
  %data = call i64 @number(ptr %buffer, i64 $Buffer_data)
  %rank = call i64 @number(ptr %buffer, i64 $Buffer_rank)
  %dims = call ptr @pointer(ptr %buffer, i64 $Buffer_dims)
  %code = call i64 @number(ptr %codes, i64 %index)
  %shape = call ptr @at(ptr %shapes, i64 %used)
  %strides = call ptr @at(ptr %all_strides, i64 %used)
  %address = inttoptr i64 %data to ptr
  %rank32 = trunc i64 %rank to i32
  %code32 = trunc i64 %code to i32
  %t0 = insertvalue %DLTensor zeroinitializer, ptr %address, 0
  %t1 = insertvalue %DLTensor %t0, i64 %device, 1
  %t2 = insertvalue %DLTensor %t1, i32 %rank32, 2
  %t3 = insertvalue %DLTensor %t2, i32 %code32, 3
  %t4 = insertvalue %DLTensor %t3, ptr %shape, 4
  %t5 = insertvalue %DLTensor %t4, ptr %strides, 5
  %tensor = getelementptr %DLTensor, ptr %tensors, i64 %index
  store %DLTensor %t5, ptr %tensor
  %next = add i64 %index, 1
  %now_used = add i64 %used, %rank
  %more_bits = or i64 %bits, %data
  br label %axes
axes:
  %left = phi i64 [ %rank, %fill ], [ %axis, %step ]
  %stride = phi i64 [ 1, %fill ], [ %outer_stride, %step ]
  %has_axis = icmp sgt i64 %left, 0
  br i1 %has_axis, label %step, label %loop
step:
  %axis = sub i64 %left, 1
  %size = call i64 @number(ptr %dims, i64 %axis)
  %size.at = call ptr @at(ptr %shape, i64 %axis)
  %stride.at = call ptr @at(ptr %strides, i64 %axis)
  store i64 %size, ptr %size.at
  store i64 %stride, ptr %stride.at
  %outer_stride = mul i64 %stride, %size
  br label %axes
done:
  ret i64 %bits
}
