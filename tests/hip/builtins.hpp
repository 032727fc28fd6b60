// AMD's builtins on the host, where each thread of a block is a fiber. The matrix instructions follow the formulas that
// AMD's matrix instruction calculator prints, and nothing of the library's.
#include <ucontext.h>

namespace host {

inline unsigned thread, threads, block[3];
inline ucontext_t fibers[1024], scheduler;
inline unsigned long arrivals[1024][2];  // at the meetings of the block, and of the wave
inline const void* offered[1024];

inline void meet(bool whole_block) {
  const unsigned first = whole_block ? 0 : thread / WAVE * WAVE;
  const unsigned long own = ++arrivals[thread][whole_block];
  for (unsigned other = first; other < (whole_block ? threads : first + WAVE); ++other) {
    while (arrivals[other][whole_block] < own) swapcontext(&fibers[thread], &scheduler);
  }
}

// `use` gets a function that gives any lane's value.
template <typename Value, typename Use>
auto across_wave(Value own, Use use) {
  offered[thread] = &own;
  meet(false);
  const auto result = use([](int lane) { return *static_cast<const Value*>(offered[thread / WAVE * WAVE + lane]); });
  meet(false);
  return result;
}

inline float number(_Float16 half) { return half; }
inline float number(unsigned short upper) { return __builtin_bit_cast(float, upper << 16); }

template <typename Operand>
struct Operands {
  Operand a, b;
};

// A[i][k] is item k % 4 of lane 16 * (k / 4) + i, as B[k][j] is for j. D[i][j] is item i % 4 of lane 16 * (i / 4) + j.
template <typename Operand, typename Sums>
Sums mfma(Operand a, Operand b, Sums c, int /*cbsz*/, int /*abid*/, int /*blgp*/) {
  return across_wave(Operands<Operand>{a, b}, [&](auto of) {
    for (int item = 0, j = thread % 16; item < 4; ++item) {
      for (int k = 0, i = thread % 64 / 16 * 4 + item; k < 16; ++k)
        c[item] += number(of(16 * (k / 4) + i).a[k % 4]) * number(of(16 * (k / 4) + j).b[k % 4]);
    }
    return c;
  });
}

// A[i][k] is item k of lanes i and i + 16, as B[k][j] is for j. D[i][j] is item i / 2 of lane 16 * i % 32 + j. Each
// half of the wave reads the other's copy here, which shows any difference between them.
template <typename Operand, typename Sums>
Sums wmma(Operand a, Operand b, Sums c) {
  return across_wave(Operands<Operand>{a, b}, [&](auto of) {
    for (int item = 0, j = thread % 16, half = thread & 16; item < 8; ++item) {
      for (int k = 0, i = 2 * item + half / 16; k < 16; ++k)
        c[item] += number(of(16 - half + i).a[k]) * number(of(16 - half + j).b[k]);
    }
    return c;
  });
}

inline int bpermute(int address, int value) {
  return across_wave(value, [&](auto of) { return of(address / 4 % WAVE); });
}

inline unsigned perm(unsigned long high, unsigned low, unsigned selectors) {
  unsigned result = 0;
  for (int bit = 0; bit < 32; bit += 8) result |= ((high << 32 | low) >> 8 * (selectors >> bit & 255) & 255) << bit;
  return result;
}

inline void (*body)();
inline void** arguments;
inline unsigned ended;

template <typename... Parameters>
void call(void (*kernel)(Parameters...)) {
  struct Ordered {  // braces take their values from left to right
    Ordered(void (*function)(Parameters...), Parameters... values) { function(values...); }
  };
  void** next = arguments;
  Ordered{kernel, *static_cast<Parameters*>(*next++)...};
  for (++ended;;) swapcontext(&fibers[thread], &scheduler);
}

inline void run_block() {
  static char stacks[1024][64 << 10];
  for (thread = ended = 0; thread < threads; ++thread) {
    getcontext(&fibers[thread]);
    fibers[thread].uc_stack = {stacks[thread], 0, sizeof stacks[0]};
    makecontext(&fibers[thread], body, 0);
    arrivals[thread][0] = arrivals[thread][1] = 0;
  }
  for (thread = 0; ended < threads; thread = (thread + 1) % threads) swapcontext(&scheduler, &fibers[thread]);
}

}  // namespace host

void run_kernel();

extern "C" void run_grid(unsigned x, unsigned y, unsigned z, unsigned threads, void** arguments) {
  host::body = run_kernel, host::threads = threads, host::arguments = arguments;
  for (unsigned i = 0; i < x * y * z; ++i) {
    host::block[0] = i % x, host::block[1] = i / x % y, host::block[2] = i / x / y;
    host::run_block();
  }
}

#define __builtin_amdgcn_workitem_id_x() host::thread
#define __builtin_amdgcn_workgroup_id_x() host::block[0]
#define __builtin_amdgcn_workgroup_id_y() host::block[1]
#define __builtin_amdgcn_workgroup_id_z() host::block[2]
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() host::meet(true)
#define __builtin_amdgcn_wave_barrier() host::meet(false)
#define __builtin_amdgcn_ds_bpermute host::bpermute
#define __builtin_amdgcn_perm host::perm
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_mfma_f32_16x16x16f16 host::mfma
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k host::mfma
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 host::wmma
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 host::wmma
#define __HIP_MEMORY_SCOPE_AGENT 4
