// Runs a grid on one CPU thread: block after block, and each block's threads in a shuffled order.
// A thread that may meet a barrier runs on a fiber of its own.
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct dim3 { unsigned x, y, z; };
dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {
const int FINISHED = -1;
const char DIVERGED[] = "the threads of a block do not all reach the same barrier";

struct Fiber { void* resume[5]; bool started; int site; char stack[1 << 17]; };
Fiber fibers[1024], *running;
void* scheduler[5];
unsigned order[1024], seed;

void (*kernel)(void*);
void* arguments;
const volatile void* shared[256];
unsigned long shared_count, shared_size;

sigjmp_buf abandon;
const char* fault;
void fail(const char* why) { fault = why; siglongjmp(abandon, 1); }
void on_signal(int n) { fail(n == SIGFPE ? "division by zero" : "access outside any allocation"); }

// Unlike swapcontext, these make no system call.
__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) void hand_over(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }

void pause_at(int site) { running->site = site; hand_over(running->resume, scheduler); }
void fiber_main() { for (;;) { kernel(arguments); pause_at(FINISHED); } }

__attribute__((noinline)) void start(Fiber* fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber->stack;
  context.uc_stack.ss_size = sizeof fiber->stack;
  makecontext(&context, fiber_main, 0);
  fiber->started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Run the thread that is `turn`th in the order, and return where it stops.
int advance(unsigned turn) {
  threadIdx.x = order[turn];
  running = &fibers[turn];
  if (running->started) hand_over(scheduler, running->resume); else start(running);
  running = nullptr;
  return fibers[turn].site;
}

void run_block() {
  shared_count = shared_size = 0;
  int site = advance(0);
  if (site == FINISHED) {  // The first thread met no barrier, so the others need no fibers.
    for (unsigned turn = 1; turn < blockDim.x; turn++) { threadIdx.x = order[turn]; kernel(arguments); }
    return;
  }
  for (;; site = advance(0)) {
    for (unsigned turn = 1; turn < blockDim.x; turn++) if (advance(turn) != site) fail(DIVERGED);
    if (site == FINISHED) return;
  }
}

void run_grid() {
  for (unsigned i = 0; i < blockDim.x; i++) {
    unsigned j = rand_r(&seed) % (i + 1);
    order[i] = order[j];
    order[j] = i;
  }
  unsigned long count = 1ul * gridDim.x * gridDim.y * gridDim.z;
  bool backwards = rand_r(&seed) & 1;
  for (unsigned long i = 0; i < count; i++) {
    unsigned long b = backwards ? count - 1 - i : i;
    blockIdx = {unsigned(b % gridDim.x), unsigned(b / gridDim.x % gridDim.y), unsigned(b / gridDim.x / gridDim.y)};
    run_block();
  }
}
}  // namespace

namespace standin {
void barrier(int site) { if (running) pause_at(site); else fail(DIVERGED); }

// The first thread of a block to declare a shared array fills it with NaN.
void share(const volatile void* array, unsigned long size) {
  for (unsigned i = 0; i < shared_count; i++) if (shared[i] == array) return;
  shared[shared_count++] = array;
  if ((shared_size += size) > 48 << 10) fail("more than 48 KB of static shared memory");
  memset(const_cast<void*>(array), 0xFF, size);
}
}  // namespace standin

// Return what went wrong, or null.
extern "C" const char* launch(void (*entry)(void*), void* values, const unsigned* sizes, unsigned number) {
  kernel = entry, arguments = values, seed = number, fault = nullptr;
  gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], 1, 1};
  const int signals[] = {SIGSEGV, SIGBUS, SIGFPE};
  struct sigaction handler = {}, outer[3];
  handler.sa_handler = on_signal;
  for (int i = 0; i < 3; i++) sigaction(signals[i], &handler, &outer[i]);
  if (!sigsetjmp(abandon, 1)) run_grid();
  for (int i = 0; i < 3; i++) sigaction(signals[i], &outer[i], nullptr);
  if (fault) for (Fiber& fiber : fibers) fiber.started = false;
  running = nullptr;
  return fault;
}
