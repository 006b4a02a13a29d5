; The thread pool. pool.py fills in the placeholders and the settings, and describes the two public functions.
; It is compiled without optimisation to start quickly, so nothing here relies on inlining.

; Settings.
@limit = global i64 1
@team_cap = global ptr null                 ; if set, a function whose result caps the limit
@omp_get_max_threads = global ptr null
@omp_get_thread_num = global ptr null
@GOMP_parallel = global ptr null            ; if set, jobs run on OpenMP's team and not on our workers

; State, which a forked child clears. Words that threads spin on have a cache line each.
@busy = global i32 0, align 64
@workers = global i32 0
@job = global ptr null, align 64
@epoch = global i32 0                       ; counts jobs; idle workers wait on it
@sleepers = global i32 0, align 64
@active = global i32 0, align 64            ; workers that may be looking at @job
@caller_sleeps = global i32 0

; kernel, args, groups, threads, ranges, groups per claim
%Job = type { ptr, ptr, i64, i64, ptr, i64 }
; One thread's share: its next group, its end, and padding to a cache line
%Range = type { i64, i64, [6 x i64] }

declare i64 @syscall(i64, ...)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i64 @memcpy(i64, i64, i64)
declare i64 @pread(i32, i64, i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

define i64 @thread_count() nounwind {
  %limit = load i64, ptr @limit
  %ask = load ptr, ptr @team_cap
  %alone = icmp eq ptr %ask, null
  br i1 %alone, label %own, label %shared
own:
  ret i64 %limit
shared:
  %team = call i32 %ask()
  %wide = sext i32 %team to i64
  %count = call i64 @llvm.smin.i64(i64 %wide, i64 %limit)
  ret i64 %count
}

define void @parallel(ptr %kernel, ptr %args, i64 %groups) nounwind {
  %several = icmp sgt i64 %groups, 1
  br i1 %several, label %count, label %inline
count:
  %available = call i64 @thread_count()
  %threaded = icmp sgt i64 %available, 1
  br i1 %threaded, label %claim, label %inline
claim:
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %ours = icmp eq i32 %was_busy, 0
  br i1 %ours, label %spread, label %inline
spread:
  call void @spread(ptr %kernel, ptr %args, i64 %groups, i64 %available)
  store atomic i32 0, ptr @busy release, align 4
  ret void
inline:
  call void @run_groups(ptr %kernel, ptr %args, i64 0, i64 %groups, i64 %groups)
  ret void
}

define internal void @run_groups(ptr %kernel, ptr %args, i64 %first, i64 %end, i64 %groups) nounwind {
entry:
  br label %test
test:
  %group = phi i64 [%first, %entry], [%next, %run]
  %more = icmp slt i64 %group, %end
  br i1 %more, label %run, label %done
run:
  call void %kernel(ptr %args, i64 %group, i64 %groups)
  %next = add i64 %group, 1
  br label %test
done:
  ret void
}

; Gives each thread a contiguous range, as PyTorch's static split does, so that it meets memory that it has cached.
define internal void @spread(ptr %kernel, ptr %args, i64 %groups, i64 %available) nounwind {
entry:
  %job = alloca %Job
  %threads = call i64 @llvm.smin.i64(i64 %available, i64 %groups)
  %ranges = alloca %Range, i64 %threads, align 64
  %last = sub i64 %groups, 1
  %share_less_one = udiv i64 %last, %threads
  %share = add i64 %share_less_one, 1
  %claim_less_one = udiv i64 %share_less_one, 64
  %claim = add i64 %claim_less_one, 1
  %j0 = insertvalue %Job poison, ptr %kernel, 0
  %j1 = insertvalue %Job %j0, ptr %args, 1
  %j2 = insertvalue %Job %j1, i64 %groups, 2
  %j3 = insertvalue %Job %j2, i64 %threads, 3
  %j4 = insertvalue %Job %j3, ptr %ranges, 4
  %j5 = insertvalue %Job %j4, i64 %claim, 5
  store %Job %j5, ptr %job
  br label %fill
fill:
  %thread = phi i64 [0, %entry], [%next, %fill]
  %first = phi i64 [0, %entry], [%end, %fill]
  %past = add i64 %first, %share
  %end = call i64 @llvm.smin.i64(i64 %past, i64 %groups)
  %first_at = getelementptr %Range, ptr %ranges, i64 %thread, i32 0
  %end_at = getelementptr %Range, ptr %ranges, i64 %thread, i32 1
  store i64 %first, ptr %first_at
  store i64 %end, ptr %end_at
  %next = add i64 %thread, 1
  %more = icmp slt i64 %next, %threads
  br i1 %more, label %fill, label %start
start:
  %openmp = load atomic ptr, ptr @GOMP_parallel acquire, align 8
  %no_team = icmp eq ptr %openmp, null
  ; OpenMP waits for every thread of its team, so one busy core would cost each chunk of a copy a time slice.
  %copies = icmp eq ptr %kernel, @copy
  %alone = or i1 %no_team, %copies
  br i1 %alone, label %own, label %shared
own:
  call void @start_workers(i64 %threads)
  call void @run_on_workers(ptr %job)
  ret void
shared:
  ; Never a smaller team than the usual one: libgomp would end the spare threads, and start them again for PyTorch.
  %ask = load ptr, ptr @omp_get_max_threads
  %usual = call i32 %ask()
  %usual_wide = sext i32 %usual to i64
  %team_wide = call i64 @llvm.smax.i64(i64 %usual_wide, i64 %available)
  %team = trunc i64 %team_wide to i32
  call void %openmp(ptr @team_member, ptr %job, i32 %team, i32 0)
  ret void
}

; Empties the thread's own range, then everyone else's. So the job completes however few threads turn up.
define internal void @work(ptr %job, i64 %thread) nounwind {
entry:
  %fields = load %Job, ptr %job
  %kernel = extractvalue %Job %fields, 0
  %args = extractvalue %Job %fields, 1
  %groups = extractvalue %Job %fields, 2
  %threads = extractvalue %Job %fields, 3
  %ranges = extractvalue %Job %fields, 4
  %claim = extractvalue %Job %fields, 5
  %wanted = icmp slt i64 %thread, %threads
  br i1 %wanted, label %visit, label %done
visit:
  %owner = phi i64 [%thread, %entry], [%next_owner, %leave]
  %next_at = getelementptr %Range, ptr %ranges, i64 %owner, i32 0
  %end_at = getelementptr %Range, ptr %ranges, i64 %owner, i32 1
  %end = load i64, ptr %end_at
  br label %peek
peek:
  %seen = load atomic i64, ptr %next_at monotonic, align 8
  %some_left = icmp slt i64 %seen, %end
  br i1 %some_left, label %take, label %leave
take:
  %first = atomicrmw add ptr %next_at, i64 %claim monotonic
  %past = add i64 %first, %claim
  %stop = call i64 @llvm.smin.i64(i64 %past, i64 %end)
  call void @run_groups(ptr %kernel, ptr %args, i64 %first, i64 %stop, i64 %groups)
  br label %peek
leave:
  %after = add i64 %owner, 1
  %wraps = icmp eq i64 %after, %threads
  %next_owner = select i1 %wraps, i64 0, i64 %after
  %back_home = icmp eq i64 %next_owner, %thread
  br i1 %back_home, label %done, label %visit
done:
  ret void
}

define internal void @team_member(ptr %job) nounwind {
  %ask = load ptr, ptr @omp_get_thread_num
  %number = call i32 %ask()
  %thread = sext i32 %number to i64
  call void @work(ptr %job, i64 %thread)
  ret void
}

; A thread that the system refuses is done without.
define internal void @start_workers(i64 %threads) nounwind {
  %handle = alloca i64
  br label %test
test:
  %started = load i32, ptr @workers
  %number = add i32 %started, 1
  %thread = sext i32 %number to i64
  %needed = icmp slt i64 %thread, %threads
  br i1 %needed, label %start, label %done
start:
  store i32 %number, ptr @workers
  %argument = inttoptr i64 %thread to ptr
  call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %argument)
  br label %test
done:
  ret void
}

; The caller waits only for workers that joined in time, never for one to wake up.
define internal void @run_on_workers(ptr %job) nounwind {
  store atomic ptr %job, ptr @job seq_cst, align 8
  atomicrmw add ptr @epoch, i32 1 seq_cst
  call void @wake(ptr @epoch, ptr @sleepers)
  call void @work(ptr %job, i64 0)
  store atomic ptr null, ptr @job seq_cst, align 8
  br label %test
test:
  %active = load atomic i32, ptr @active seq_cst, align 4
  %finished = icmp eq i32 %active, 0
  br i1 %finished, label %done, label %wait
wait:
  call void @await_change(ptr @active, i32 %active, ptr @caller_sleeps)
  br label %test
done:
  ret void
}

define internal ptr @worker(ptr %argument) nounwind {
  %thread = ptrtoint ptr %argument to i64
  br label %look
look:
  %epoch = load atomic i32, ptr @epoch seq_cst, align 4
  atomicrmw add ptr @active, i32 1 seq_cst
  %job = load atomic ptr, ptr @job seq_cst, align 8
  %none = icmp eq ptr %job, null
  br i1 %none, label %rest, label %help
help:
  call void @work(ptr %job, i64 %thread)
  br label %rest
rest:
  atomicrmw sub ptr @active, i32 1 seq_cst
  call void @wake(ptr @active, ptr @caller_sleeps)
  call void @await_change(ptr @epoch, i32 %epoch, ptr @sleepers)
  br label %look
}

; Spins for about 100 microseconds, then sleeps. It may return early.
define internal void @await_change(ptr %word, i32 %old, ptr %sleeping) nounwind {
entry:
  br label %test
test:
  %spins = phi i32 [0, %entry], [%next, %spin]
  %now = load atomic i32, ptr %word monotonic, align 4
  %same = icmp eq i32 %now, %old
  br i1 %same, label %spin, label %done
spin:
  call void $pause
  %next = add i32 %spins, 1
  %patient = icmp ult i32 %next, 4000
  br i1 %patient, label %test, label %sleep
sleep:
  atomicrmw add ptr %sleeping, i32 1 seq_cst
  call i64 (i64, ...) @syscall(i64 $futex, ptr %word, i32 128, i32 %old, ptr null)  ; FUTEX_WAIT_PRIVATE
  atomicrmw sub ptr %sleeping, i32 1 seq_cst
  br label %done
done:
  ret void
}

define internal void @wake(ptr %word, ptr %sleeping) nounwind {
  %count = load atomic i32, ptr %sleeping seq_cst, align 4
  %nobody = icmp eq i32 %count, 0
  br i1 %nobody, label %done, label %wake
wake:
  call i64 (i64, ...) @syscall(i64 $futex, ptr %word, i32 129, i32 2147483647)  ; FUTEX_WAKE_PRIVATE
  br label %done
done:
  ret void
}

; The arguments are a destination, a source, a size and a descriptor. Unless that is negative, the source is an offset
; in its file, and a read that falls short sets the fifth word.
define void @copy(ptr %args, i64 %group, i64 %groups) nounwind {
  %words = load [4 x i64], ptr %args
  %to = extractvalue [4 x i64] %words, 0
  %from = extractvalue [4 x i64] %words, 1
  %size = extractvalue [4 x i64] %words, 2
  %file = extractvalue [4 x i64] %words, 3
  %even = udiv i64 %size, %groups
  %padded = add i64 %even, 64
  %share = and i64 %padded, -64
  %start = mul i64 %share, %group
  %left = sub i64 %size, %start
  %bytes = call i64 @llvm.smin.i64(i64 %share, i64 %left)
  %to.part = add i64 %to, %start
  %from.part = add i64 %from, %start
  %in_memory = icmp slt i64 %file, 0
  br i1 %in_memory, label %move, label %read
move:
  call i64 @memcpy(i64 %to.part, i64 %from.part, i64 %bytes)
  ret void
read:
  %descriptor = trunc i64 %file to i32
  %got = call i64 @pread(i32 %descriptor, i64 %to.part, i64 %bytes, i64 %from.part)
  %missing = xor i64 %got, %bytes
  %short = getelementptr i64, ptr %args, i64 4
  atomicrmw or ptr %short, i64 %missing monotonic
  ret void
}
