// What CUDA C adds to C++. Like bare NVRTC, it has no standard headers.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __syncthreads() standin::barrier(__COUNTER__)

struct dim3 { unsigned x, y, z; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

#pragma GCC visibility push(default)
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
namespace standin {
void barrier(int site);
void share(const volatile void* array, unsigned long size);
}
extern "C" {
float expf(float), expm1f(float), logf(float), log1pf(float), tanhf(float), sqrtf(float);
float fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float);
float powf(float, float), fminf(float, float), fmaxf(float, float), fmaf(float, float, float);
}
#pragma GCC visibility pop

#define INLINE static inline __attribute__((always_inline))
#define MIN_AND_MAX(T) \
  INLINE T min(T a, T b) { return b < a ? b : a; } \
  INLINE T max(T a, T b) { return a < b ? b : a; }
MIN_AND_MAX(int) MIN_AND_MAX(unsigned) MIN_AND_MAX(long long)
INLINE float min(float a, float b) { return fminf(a, b); }
INLINE float max(float a, float b) { return fmaxf(a, b); }
INLINE int abs(int x) { return x < 0 ? -x : x; }
INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
INLINE bool isnan(float x) { return x != x; }
INLINE bool isfinite(float x) { return __builtin_isfinite(x); }
INLINE float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
INLINE float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
INLINE int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

// One thread runs at a time, so everything is atomic.
INLINE void __threadfence() {}
#define ATOMIC(name, T, next) INLINE T name(T* p, T x) { T old = *p; *p = next; return old; }
ATOMIC(atomicAdd, int, old + x) ATOMIC(atomicAdd, unsigned, old + x) ATOMIC(atomicAdd, float, old + x)
ATOMIC(atomicInc, unsigned, old >= x ? 0 : old + 1)
#undef ATOMIC
#undef MIN_AND_MAX
#undef INLINE
