#include <pthread.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "codegen/codegen.hpp"
#include "ir/print.hpp"
#include "runtime/cpu/cpu.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "support/error.hpp"
#include "support/shared_library.hpp"

namespace bitlathe::cpu {
namespace {

bool has_feature([[maybe_unused]] std::string_view feature) {
#ifdef __x86_64__
  if (feature == "avx2")
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  if (feature == "avxvnni") return __builtin_cpu_supports("avxvnni");
  if (feature == "avx512") {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  }
  if (feature == "amx") {  // Linux lets a process use the tiles once it has asked
    constexpr int request_permission = 0x1023;
    constexpr int tile_data = 18;
    return __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("amx-bf16") &&
           __builtin_cpu_supports("avx512bf16") && syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  }
#elif defined(__aarch64__)
  if (feature == "neon") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return false;
}

const Target& chosen_target() {
  if (const Target* forced = forced_target(Family::cpu)) {
    if (!can_run(*forced))
      throw system_error("BITLATHE_TARGET is {}, but this processor lacks those instructions", forced->name);
    return *forced;
  }
  return *std::ranges::find_if(all_targets().rbegin(), all_targets().rend(), can_run);
}

// A level builds only the kernels that it runs better than the levels before it.
const Precompiled* precompiled(const Request& request, const Target& target) {
  const std::string key = request.key();
  const Precompiled* found = nullptr;
  for (const Precompiled& kernel : precompiled_kernels()) {
    if (kernel.key == key && target.has_all(target_named(kernel.target).features)) found = &kernel;
  }
  return found;
}

std::int64_t stack_size() {
  pthread_attr_t attributes;
  std::size_t size = 0;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return std::numeric_limits<std::int64_t>::max();
  pthread_attr_getstacksize(&attributes, &size);
  pthread_attr_destroy(&attributes);
  return static_cast<std::int64_t>(size);
}

// A kernel's local arrays lie on the stack. The library's take up to 320 KB.
void check_stack(std::int64_t local_size) {
  const std::int64_t needed = std::max<std::int64_t>(local_size + (128 << 10), 500 << 10);
  thread_local const std::int64_t size = stack_size();
  if (size < needed)
    throw system_error("this thread has a stack of {} KB, but a CPU kernel needs {} KB", size >> 10, needed >> 10);
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Request& request, const Target& target, Entry* entry, Device& device)
      : Executable(request.lowered(target, entry != nullptr ? lang::Portion::launch : lang::Portion::whole), "cpu"),
        entry_(entry) {
    if (entry_ != nullptr) return;
    library_.emplace(SharedLibrary::from_bytes(device.binary_for(kernel()).code))
        .bind(entry_, codegen::symbol_of(kernel()).c_str());
  }

 private:
  void start(Launch& launch, Stream /*stream*/) const override {
    const auto& grid = launch.grid;
    launch.values.resize(value_count());
    const ir::Bits& failed = launch.values.emplace_back();
    parallel_for(grid[0] * grid[1] * grid[2], [&](std::int64_t block) {
      check_stack(kernel().local_size + kernel().shared_size);
      entry_(reinterpret_cast<const unsigned long long*>(launch.values.data()), static_cast<int>(block % grid[0]),
             static_cast<int>(block / grid[0] % grid[1]), static_cast<int>(block / grid[0] / grid[1]));
    });
    if (failed == 0) return;
    ir::Bits number = 0;
    walk(kernel().body, [&](const ir::Op& op) {
      if (op.code == ir::OpCode::assertion && ++number == failed) throw Error(ErrorKind::value, ir::failure_of(op));
    });
  }

  Entry* entry_;
  std::optional<SharedLibrary> library_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Target& target)
      : Device({"cpu", "cpu", "the host's processor", target, thread_count(),
                std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 32L << 20)}) {}

 private:
  std::unique_ptr<Executable> load(const Request& request) override {
    if (const Precompiled* built = precompiled(request, facts.target))
      return std::make_unique<CpuExecutable>(request, target_named(built->target), built->entry, *this);
    return std::make_unique<CpuExecutable>(request, facts.target, nullptr, *this);
  }

  std::string compile_source(const std::string& source) override { return compile(source, facts.target); }
};

}  // namespace

bool can_run(const Target& target) {
  return target.family == Family::cpu && std::ranges::all_of(target.features, has_feature);
}

std::unique_ptr<Device> open() { return std::make_unique<CpuDevice>(chosen_target()); }

}  // namespace bitlathe::cpu
