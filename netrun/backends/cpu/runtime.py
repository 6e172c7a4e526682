"""The native side of the thread pool, as LLVM text.

A run is a table of steps. The calling thread leads: it deals a step's tasks out to one queue for
each thread, works through its own, takes from the others, and waits until every *task* is done.
It never waits for a thread, so one that is asleep or has lost its core only costs its help.
"""

from __future__ import annotations

from netrun.backends.cpu.target import Target

STEP_WORDS = 5
"""A step is: its kernel, its table of buffers, its task count, the time, and a flag's address."""

# The pool is an array of 64-bit words. What changes often has a 128-byte line to itself.
ACQUIRE, RELEASE, YIELD, THREADS = 0, 1, 2, 3
GENERATION, STEP, WIDTH = 16, 17, 18
UNFINISHED = 32
SLEEPERS = 48
THREAD_BASE, THREAD_WORDS = 64, 32
QUEUE, ASLEEP, LOCK = 0, 16, 17
"""Offsets in a thread's words. A queue is (end << 32) + next."""

WORKER_SPINS = 20_000
"""About half a millisecond, which bridges the Python between two training steps."""
LEADER_SPINS = 4_000
SPINS_BETWEEN_YIELDS = 256
NAP_MICROSECONDS = 50
FLUSH_DENORMALS = 0x8040


def runtime_module(name: str, target: Target) -> str:
    """Return a module that defines `i64 name(ptr pool, i64 thread, ptr steps, ptr end)`.

    Thread 0 runs the steps, alone if the pool is null, and returns 1 if a flag stopped it.
    Any other thread serves the pool and never returns.
    """
    pause = "@llvm.x86.sse2.pause()" if target.is_x86 else "@llvm.aarch64.isb(i32 15)"
    # Denormals are very slow on x86. ARM handles them at full speed.
    enter, leave = (
        (_FLUSH, "call void @llvm.x86.sse.ldmxcsr(ptr %saved)") if target.is_x86 else ("", "")
    )
    return f"""
define i64 @{name}(ptr %pool, i64 %thread, ptr %steps, ptr %end) nounwind {{
  {enter}
  %leads = icmp eq i64 %thread, 0
  br i1 %leads, label %lead, label %serve
serve:
  call void @serve(ptr %pool, i64 %thread)
  unreachable
lead:
  %halted = call i64 @lead(ptr %pool, ptr %steps, ptr %end)
  {leave}
  ret i64 %halted
}}

define private i64 @lead(ptr %pool, ptr %steps, ptr %end) nounwind {{
entry:
  br label %next
next:
  %step = phi ptr [%steps, %entry], [%following, %check], [%following, %flagged]
  %finished = icmp eq ptr %step, %end
  br i1 %finished, label %done, label %begin
begin:
  %following = getelementptr i64, ptr %step, i64 {STEP_WORDS}
  {_load("tasks", "%step", 2)}
  %several = icmp ugt i64 %tasks, 1
  %pooled = icmp ne ptr %pool, null
  %shared = and i1 %several, %pooled
  br i1 %shared, label %together, label %alone
together:
  call void @share(ptr %pool, ptr %step, i64 %tasks)
  br label %check
alone:
  %task = phi i64 [0, %begin], [%later, %alone]
  call void @run_task(ptr %step, i64 %task, i64 0)
  %later = add i64 %task, 1
  %more = icmp ult i64 %later, %tasks
  br i1 %more, label %alone, label %check
check:
  {_load("flag", "%step", 4, "ptr")}
  %unflagged = icmp eq ptr %flag, null
  br i1 %unflagged, label %next, label %flagged
flagged:
  %alarm = load float, ptr %flag
  %calm = fcmp oeq float %alarm, 0.0
  br i1 %calm, label %next, label %halt
halt:
  ret i64 1
done:
  ret i64 0
}}

{_run_task()}

; Deal the tasks out in order, so that a thread keeps the same part of the data from step to step.
define private void @share(ptr %pool, ptr %step, i64 %tasks) nounwind {{
entry:
  {_load("threads", "%pool", THREADS)}
  %width = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  {_word("current", "%pool", STEP)}
  store atomic ptr %step, ptr %current monotonic, align 8
  {_word("breadth", "%pool", WIDTH)}
  store atomic i64 %width, ptr %breadth monotonic, align 8
  {_word("unfinished", "%pool", UNFINISHED)}
  store atomic i64 %tasks, ptr %unfinished monotonic, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %entry], [%neighbour, %deal]
  %first = phi i64 [0, %entry], [%last, %deal]
  %neighbour = add i64 %thread, 1
  %scaled = mul i64 %neighbour, %tasks
  %last = udiv i64 %scaled, %width
  %high = shl i64 %last, 32
  %range = or i64 %high, %first
  {_thread_word("queue", "%thread", QUEUE)}
  store atomic i64 %range, ptr %queue release, align 8
  %more = icmp ult i64 %neighbour, %width
  br i1 %more, label %deal, label %announce
announce:
  {_word("generation", "%pool", GENERATION)}
  %former = load atomic i64, ptr %generation monotonic, align 8
  %fresh = add i64 %former, 1
  store atomic i64 %fresh, ptr %generation release, align 8
  {_word("sleepers", "%pool", SLEEPERS)}
  %sleeping = load atomic i64, ptr %sleepers monotonic, align 8
  %all_awake = icmp eq i64 %sleeping, 0
  br i1 %all_awake, label %work, label %wake
wake:
  call void @wake(ptr %pool, i64 %width)
  br label %work
work:
  call void @drain(ptr %pool, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%spun, %spin], [0, %nap]
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %over = icmp eq i64 %left, 0
  br i1 %over, label %done, label %spin
spin:
  %spun = call i64 @spin(ptr %pool, i64 %spins)
  %patient = icmp ult i64 %spun, {LEADER_SPINS}
  br i1 %patient, label %wait, label %nap
nap:
  ; A helper may have lost its core in mid-task. Sleeping offers it this one.
  call void @park(ptr %pool, i64 0, i64 {NAP_MICROSECONDS})
  br label %wait
done:
  ret void
}}

; Run tasks from this thread's queue, then from the others'. A task that is claimed keeps its
; step from ending, so the step is read after the claim, and reported only at the end.
define private void @drain(ptr %pool, i64 %thread) nounwind {{
entry:
  {_word("breadth", "%pool", WIDTH)}
  %width = load atomic i64, ptr %breadth monotonic, align 8
  %wanted = icmp ult i64 %thread, %width
  br i1 %wanted, label %look, label %idle
look:
  %turn = phi i64 [0, %entry], [%turn, %run], [%next_turn, %pass]
  %count = phi i64 [0, %entry], [%counted, %run], [%count, %pass]
  %around = add i64 %thread, %turn
  %owner = urem i64 %around, %width
  {_thread_word("queue", "%owner", QUEUE)}
  %seen = load atomic i64, ptr %queue monotonic, align 8
  {_unclaimed("seen")}
  br i1 %seen.open, label %claim, label %pass
claim:
  %got = atomicrmw add ptr %queue, i64 1 acquire
  {_unclaimed("got")}
  br i1 %got.open, label %run, label %pass
run:
  {_word("current", "%pool", STEP)}
  %step = load atomic ptr, ptr %current monotonic, align 8
  call void @run_task(ptr %step, i64 %got.next, i64 %thread)
  %counted = add i64 %count, 1
  br label %look
pass:
  %next_turn = add i64 %turn, 1
  %more = icmp ult i64 %next_turn, %width
  br i1 %more, label %look, label %finish
finish:
  %helped = icmp ne i64 %count, 0
  br i1 %helped, label %report, label %idle
report:
  {_word("unfinished", "%pool", UNFINISHED)}
  atomicrmw sub ptr %unfinished, i64 %count release
  br label %idle
idle:
  ret void
}}

define private void @serve(ptr %pool, i64 %thread) nounwind {{
entry:
  {_word("generation", "%pool", GENERATION)}
  {_word("sleepers", "%pool", SLEEPERS)}
  {_thread_word("asleep", "%thread", ASLEEP)}
  br label %watch
watch:
  %known = phi i64 [0, %entry], [%now, %work], [%known, %spin], [%known, %sleep]
  %spins = phi i64 [0, %entry], [0, %work], [%spun, %spin], [0, %sleep]
  %now = load atomic i64, ptr %generation acquire, align 8
  %same = icmp eq i64 %now, %known
  br i1 %same, label %spin, label %work
work:
  call void @drain(ptr %pool, i64 %thread)
  br label %watch
spin:
  %spun = call i64 @spin(ptr %pool, i64 %spins)
  %patient = icmp ult i64 %spun, {WORKER_SPINS}
  br i1 %patient, label %watch, label %sleep
sleep:
  ; A step that is announced just now passes this thread by, and the next one wakes it.
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call void @park(ptr %pool, i64 %thread, i64 -1)
  br label %watch
}}

define private void @wake(ptr %pool, i64 %width) nounwind {{
entry:
  {_word("sleepers", "%pool", SLEEPERS)}
  {_load("release", "%pool", RELEASE, "ptr")}
  br label %ask
ask:
  %thread = phi i64 [1, %entry], [%neighbour, %pass]
  {_thread_word("asleep", "%thread", ASLEEP)}
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %awake = icmp eq i64 %was, 0
  br i1 %awake, label %pass, label %rouse
rouse:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  {_thread_word("home", "%thread", LOCK)}
  %lock = load ptr, ptr %home
  call void %release(ptr %lock)
  br label %pass
pass:
  %neighbour = add i64 %thread, 1
  %more = icmp ult i64 %neighbour, %width
  br i1 %more, label %ask, label %done
done:
  ret void
}}

; Wait a moment, and count it. Now and then, let a thread that shares this core have it.
define private i64 @spin(ptr %pool, i64 %spins) nounwind {{
  call void {pause}
  %spun = add i64 %spins, 1
  %phase = urem i64 %spun, {SPINS_BETWEEN_YIELDS}
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %done
yield:
  {_load("give_way", "%pool", YIELD, "ptr")}
  call i32 %give_way()
  br label %done
done:
  ret i64 %spun
}}

; Wait on a lock that is held at all other times, for at most so many microseconds.
define private void @park(ptr %pool, i64 %thread, i64 %limit) nounwind {{
  {_load("acquire", "%pool", ACQUIRE, "ptr")}
  {_thread_word("home", "%thread", LOCK)}
  %lock = load ptr, ptr %home
  call i32 %acquire(ptr %lock, i64 %limit, i32 0)
  ret void
}}
"""


def chain_module(name: str, target: Target) -> str:
    """Return a kernel that runs the same task of each step in a table.

    `bounds` holds the start and the end of a table for each thread.
    """
    return f"""
define void @{name}(ptr %bounds, i64 %task, i64 %unused, i64 %thread) nounwind {{
entry:
  %own = getelementptr [2 x i64], ptr %bounds, i64 %thread
  {_load("first", "%own", 0, "ptr")}
  {_load("end", "%own", 1, "ptr")}
  br label %next
next:
  %step = phi ptr [%first, %entry], [%following, %next]
  call void @run_task(ptr %step, i64 %task, i64 %thread)
  %following = getelementptr i64, ptr %step, i64 {STEP_WORDS}
  %finished = icmp eq ptr %following, %end
  br i1 %finished, label %done, label %next
done:
  ret void
}}

{_run_task()}"""


def _run_task() -> str:
    return f"""define private void @run_task(ptr %step, i64 %task, i64 %thread) nounwind {{
  {_load("kernel", "%step", 0, "ptr")}
  {_load("buffers", "%step", 1, "ptr")}
  {_load("time", "%step", 3)}
  call void %kernel(ptr %buffers, i64 %task, i64 %time, i64 %thread)
  ret void
}}"""


_FLUSH = f"""%saved = alloca i32
  %changed = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %saved)
  %mode = load i32, ptr %saved
  %flushing = or i32 %mode, {FLUSH_DENORMALS}
  store i32 %flushing, ptr %changed
  call void @llvm.x86.sse.ldmxcsr(ptr %changed)"""


def _word(name: str, base: str, number: int | str) -> str:
    return f"%{name} = getelementptr i64, ptr {base}, i64 {number}"


def _load(name: str, base: str, number: int, type_: str = "i64") -> str:
    return f"{_word(name + '.at', base, number)}\n  %{name} = load {type_}, ptr %{name}.at"


def _thread_word(name: str, thread: str, offset: int) -> str:
    start = _word(name + ".of_first", "%pool", THREAD_BASE + offset)
    own = f"getelementptr [{THREAD_WORDS} x i64], ptr %{name}.of_first, i64 {thread}"
    return f"{start}\n  %{name} = {own}"


def _unclaimed(queue: str) -> str:
    return f"""%{queue}.next = and i64 %{queue}, {2**32 - 1}
  %{queue}.end = lshr i64 %{queue}, 32
  %{queue}.open = icmp ult i64 %{queue}.next, %{queue}.end"""
