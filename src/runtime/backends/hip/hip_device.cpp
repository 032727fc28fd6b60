#include <algorithm>
#include <limits>

#include "base/support/error.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/hip/hip.hpp"
#include "runtime/guarded_executable.hpp"
#include "runtime/hardware/hip_runtime.hpp"

namespace bitlathe::hip {
namespace {

constexpr int out_of_memory = 2;  // hipError_t
constexpr int any_direction = 4;  // hipMemcpyDefault

// Makes a device the calling thread's for a while.
class Chosen {
 public:
  explicit Chosen(int ordinal) {
    api_->get_device.unchecked(&before_);
    api_->set_device.unchecked(ordinal);
  }
  ~Chosen() { api_->set_device.unchecked(before_); }
  Chosen(const Chosen&) = delete;
  Chosen& operator=(const Chosen&) = delete;

 private:
  const Runtime* api_ = &runtime();
  int before_ = 0;
};

class HipExecutable final : public GuardedExecutable {
 public:
  HipExecutable(ir::Kernel lowered, std::string code, Device& device, int ordinal)
      : GuardedExecutable(std::move(lowered), device), ordinal_(ordinal), code_(std::move(code)) {
    const Chosen chosen(ordinal_);
    Handle module = nullptr;  // never unloaded: a captured graph may run it at any time
    runtime().load_module(&module, code_.data());
    runtime().module_function(&function_, module, codegen::symbol_of(kernel()).c_str());
  }

 private:
  void enqueue(BoundLaunch& launch, void* failure, Stream stream) const override {
    const auto [x, y, z] = launch.grid;
    if (x * kernel().threads > std::numeric_limits<std::uint32_t>::max()) {
      throw value_error("{} has the grid {} with {} threads in a block, but HIP allows fewer than 2^32 along an axis",
                        kernel().name, bracketed(launch.grid), kernel().threads);
    }
    std::vector<void*> addresses;
    for (ir::Bits& value : std::span(launch.values).first(value_count())) addresses.push_back(&value);
    addresses.push_back(static_cast<void*>(&failure));
    const Chosen chosen(ordinal_);
    runtime().launch(function_, x, y, z, kernel().threads, 1, 1, 0, stream, addresses.data(), nullptr);
  }

  int ordinal_;
  std::string code_;  // the runtime may read it at any later time
  Handle function_ = nullptr;
};

class HipDevice final : public Device {
 public:
  HipDevice(Hardware card, int ordinal) : Device(Facts::of(std::move(card))), ordinal_(ordinal) {}

  Buffer allocate(std::int64_t size) override { return obtain(size, runtime().allocate, runtime().free); }
  Buffer scratch(std::int64_t size, Stream stream) override {
    return obtain(size, runtime().allocate_async, runtime().free_async, stream);
  }

  void upload(void* to, const void* from, std::int64_t size, Stream stream) override {
    refuse_capture(stream);
    queue_copy(to, from, size, stream);
    synchronize(stream);
  }

  void queue_copy(void* to, const void* from, std::int64_t size, Stream stream) override {
    const Chosen chosen(ordinal_);
    if (size > 0) runtime().copy(to, from, size, any_direction, stream);
  }

  bool is_capturing(Stream stream) override {
    const Chosen chosen(ordinal_);
    int status = 0;
    runtime().is_capturing(stream, &status);
    return status != 0;
  }

  void synchronize(Stream stream) override {
    refuse_capture(stream);
    const Chosen chosen(ordinal_);
    runtime().synchronize(stream);
  }

 private:
  std::unique_ptr<Executable> install(ir::Kernel kernel, const std::string& code) override {
    return std::make_unique<HipExecutable>(std::move(kernel), code, *this, ordinal_);
  }

  std::string compile_source(const std::string& source) override { return compile(source, facts.architecture); }

  template <typename Allocate, typename Free, typename... Streams>
  Buffer obtain(std::int64_t size, const Allocate& get, const Free& drop, Streams... stream) {
    const Chosen chosen(ordinal_);
    void* memory = nullptr;
    const int status = get.unchecked(&memory, std::max<std::int64_t>(size, 1), stream...);
    if (status == out_of_memory) throw system_error("{} has no room for {} bytes", facts.name, size);
    check_call(status, "an allocation");
    return {memory, [this, &drop, stream...](void* address) {
              const Chosen again(ordinal_);
              drop.unchecked(address, stream...);
            }};
  }

  void refuse_capture(Stream stream) {
    if (is_capturing(stream))
      throw value_error("on {} this waits for the device, so it cannot be part of a captured graph", facts.name);
  }

  int ordinal_;
};

}  // namespace

std::unique_ptr<Device> open(std::int64_t ordinal) {
  return std::make_unique<HipDevice>(hip_card(ordinal), static_cast<int>(ordinal));
}

}  // namespace bitlathe::hip
