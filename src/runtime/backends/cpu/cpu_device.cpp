#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "base/support/error.hpp"
#include "base/support/shared_library.hpp"
#include "compiler/codegen/codegen.hpp"
#include "compiler/ir/print.hpp"
#include "runtime/backends/cpu/cpu.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::cpu {
namespace {

constexpr std::int64_t kept_scratch = 256 << 20;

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
  CpuExecutable(ir::Kernel lowered, Entry* entry) : Executable(std::move(lowered), "cpu"), entry_(entry) {}

  CpuExecutable(ir::Kernel lowered, std::string_view code)
      : Executable(std::move(lowered), "cpu"), library_(SharedLibrary::from_bytes(code)) {
    library_->bind(entry_, codegen::symbol_of(kernel()).c_str());
  }

 private:
  void start(BoundLaunch& launch, Stream /*stream*/) const override {
    const auto& grid = launch.grid;
    launch.values.resize(value_count());
    const ir::Bits& failed = launch.values.emplace_back();
    const auto run_block = [&](std::int64_t block) {
      check_stack(kernel().local_size + kernel().shared_size);
      entry_(reinterpret_cast<const unsigned long long*>(launch.values.data()), static_cast<int>(block % grid[0]),
             static_cast<int>(block / grid[0] % grid[1]), static_cast<int>(block / grid[0] / grid[1]));
    };
    interruptible_for(grid[0] * grid[1] * grid[2], std::cref(run_block));
    if (failed == 0) return;
    ir::Bits number = 0;
    walk(kernel().body, [&](const ir::Op& op) {
      if (op.code == ir::OpCode::assertion && ++number == failed) throw Error(ErrorKind::value, ir::failure_of(op));
    });
  }

  Entry* entry_ = nullptr;
  std::optional<SharedLibrary> library_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Target& target)
      : Device({"cpu", "cpu", "the host's processor", target.architecture(), target, thread_count(),
                std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 32L << 20)}) {}

  [[nodiscard]] bool is_host() const override { return true; }

  // A thread keeps its blocks, so that a replay allocates nothing. It has more than one only if a kernel was paused.
  Buffer scratch(std::int64_t size, Stream /*stream*/) override {
    if (size > kept_scratch) return allocate(size);
    thread_local std::vector<std::pair<Buffer, std::int64_t>> blocks;
    const auto idle = std::ranges::find_if(blocks, [](const auto& block) { return block.first.use_count() <= 1; });
    auto& [memory, room] = idle != blocks.end() ? *idle : blocks.emplace_back();
    if (room < size) std::tie(memory, room) = std::pair(allocate(size), size);
    return memory;
  }

 private:
  std::unique_ptr<Executable> load(const Request& request) override {
    const Precompiled* built = precompiled(request, facts.target);
    if (built == nullptr) return Device::load(request);
    return std::make_unique<CpuExecutable>(request.lowered(target_named(built->target), lang::Portion::launch),
                                           built->entry);
  }

  std::unique_ptr<Executable> install(ir::Kernel kernel, const std::string& code) override {
    return std::make_unique<CpuExecutable>(std::move(kernel), code);
  }

  std::string compile_source(const std::string& source) override { return compile(source, facts.target); }
};

}  // namespace

std::unique_ptr<Device> open() { return std::make_unique<CpuDevice>(cpu_target()); }

}  // namespace bitlathe::cpu
