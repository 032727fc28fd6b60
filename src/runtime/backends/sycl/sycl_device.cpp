#include <algorithm>

#include "base/support/compiler.hpp"
#include "base/support/error.hpp"
#include "base/support/fork.hpp"
#include "base/support/shared_library.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/sycl/sycl.hpp"
#include "runtime/cache.hpp"
#include "runtime/guarded_executable.hpp"

namespace bitlathe::sycl {
namespace {

constexpr Compiler icpx{"BITLATHE_SYCL", "icpx", "SYCL needs its compiler", "one that is built on Clang"};

constexpr const char* bridge_source = R"(#include <sycl/sycl.hpp>
extern "C" {
void* open_queue() { return new sycl::queue(sycl::property::queue::in_order()); }
void describe(sycl::queue* queue, char* model, long* figures) {
  const sycl::device device = queue->get_device();
  device.get_info<sycl::info::device::name>().copy(model, 255);
  figures[0] = device.is_cpu();
  figures[1] = device.get_info<sycl::info::device::max_compute_units>();
  figures[2] = device.get_info<sycl::info::device::global_mem_cache_size>();
  figures[3] = device.get_info<sycl::info::device::local_mem_size>();
}
void* allocate(sycl::queue* queue, long size) { return sycl::aligned_alloc_device(128, size, *queue); }
void release(sycl::queue* queue, void* address) { queue->wait(), sycl::free(address, *queue); }
bool reaches(sycl::queue* queue, const void* address) {
  return sycl::get_pointer_type(address, queue->get_context()) != sycl::usm::alloc::unknown;
}
void copy(sycl::queue* queue, void* to, const void* from, long size) { queue->memcpy(to, from, size).wait_and_throw(); }
void finish(sycl::queue* queue) { queue->wait_and_throw(); }
})";

// Whether this is the process that first used SYCL, and no child of it.
bool has_runtime() {
  static const Process first;
  return first.is_current();
}

template <typename Signature, typename... Arguments>
auto call(const SharedLibrary& library, const std::string& name, Arguments... arguments) {
  if (!has_runtime()) throw fork_error("SYCL");
  Signature* function = nullptr;
  library.bind(function, name.c_str());
  try {
    return function(arguments...);
  } catch (const std::exception& error) {
    throw system_error("SYCL: {}", error.what());
  }
}

class SyclExecutable final : public GuardedExecutable {
 public:
  SyclExecutable(ir::Kernel lowered, std::string_view code, Device& device, void* queue)
      : GuardedExecutable(std::move(lowered), device), queue_(queue), library_(SharedLibrary::from_bytes(code)) {}

 private:
  void enqueue(BoundLaunch& launch, void* failure, Stream /*stream*/) const override {
    call<void(void*, const ir::Bits*, const std::int64_t*, void*)>(
        library_, codegen::symbol_of(kernel()) + "_packed", queue_, launch.values.data(), launch.grid.data(), failure);
  }

  void* queue_;
  SharedLibrary library_;
};

class SyclDevice final : public Device {
 public:
  SyclDevice(Facts given, SharedLibrary bridge, void* queue)
      : Device(std::move(given)), bridge_(std::move(bridge)), queue_(queue) {}

  Buffer allocate(std::int64_t size) override {
    void* memory = call<void*(void*, long)>(bridge_, "allocate", queue_, std::max<std::int64_t>(size, 1));
    if (memory == nullptr) throw system_error("{} has no room for {} bytes", facts.name, size);
    return {memory, [this](void* address) {
              if (has_runtime()) call<void(void*, void*)>(bridge_, "release", queue_, address);
            }};
  }
  Buffer allocate_array(std::int64_t size) override { return Device::allocate(size); }

  [[nodiscard]] bool reaches(const void* address) const override {
    return call<bool(void*, const void*)>(bridge_, "reaches", queue_, address);
  }

  void upload(void* to, const void* from, std::int64_t size, Stream /*stream*/) override {
    if (size > 0) call<void(void*, void*, const void*, long)>(bridge_, "copy", queue_, to, from, size);
  }
  void synchronize(Stream /*stream*/) override { call<void(void*)>(bridge_, "finish", queue_); }

 private:
  std::unique_ptr<Executable> install(ir::Kernel kernel, const std::string& code) override {
    return std::make_unique<SyclExecutable>(std::move(kernel), code, *this, queue_);
  }

  std::string compile_source(const std::string& source) override { return compile(source); }

  SharedLibrary bridge_;
  void* queue_;
};

}  // namespace

// A library notes where the compiler's own are, so that it loads with no setting of paths.
std::string compile(const std::string& source) {
  const std::string found = icpx.run({"-fsycl", "-print-file-name=libsycl.so"});
  const std::vector<std::string> options{
      "-fsycl",
      "-O2",
      "-fno-fast-math",
      "-DBITLATHE_PACKED",
      "-w",
      "-fPIC",
      "-shared",
      "-Wl,--disable-new-dtags",
      "-Xlinker",
      "-rpath=" + std::filesystem::path(found).lexically_normal().parent_path().string()};
  return cached(text("{}\n{}\n{}", icpx.run({"--version"}), join(options, " "), source),
                [&] { return icpx.compile("kernel.cpp", source, options); });
}

std::unique_ptr<Device> open() {
  const SharedLibrary bridge = SharedLibrary::from_bytes(compile(bridge_source));
  void* queue = call<void*()>(bridge, "open_queue");
  std::array<char, 256> model{};
  std::array<long, 4> figures{};
  call<void(void*, char*, long*)>(bridge, "describe", queue, model.data(), figures.data());
  const auto [is_cpu, processors, cache_size, shared_limit] = figures;
  Target target = target_named("sycl");
  target.shared_limit = std::min(target.shared_limit, shared_limit);
  if (is_cpu != 0) target.features.emplace_back("on_cpu");
  return std::make_unique<SyclDevice>(
      Device::Facts{"sycl", "cpu", model.data(), "", target, static_cast<int>(processors), cache_size}, bridge, queue);
}

}  // namespace bitlathe::sycl
