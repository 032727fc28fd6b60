#include <algorithm>
#include <bit>

#include "base/support/error.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/opencl/opencl.hpp"
#include "runtime/backends/opencl/queue.hpp"
#include "runtime/cache.hpp"
#include "runtime/guarded_executable.hpp"

namespace bitlathe::opencl {
namespace {

using Program = Owned<cl_program>;

class OpenClExecutable final : public GuardedExecutable {
 public:
  OpenClExecutable(ir::Kernel lowered, const Program& program, Device& device, Queue& queue)
      : GuardedExecutable(std::move(lowered), device),
        queue_(&queue),
        function_(
            loader().create_kernel.make(loader().release_kernel, program.get(), codegen::symbol_of(kernel()).c_str())),
        numbers_(2 * value_count()) {}

 private:
  // A kernel's arguments are its own state until it is queued.
  void enqueue(BoundLaunch& launch, void* failure, Stream /*stream*/) const override {
    const Loader& api = loader();  // before the lock, which a forked child may find taken
    const std::scoped_lock lock(mutex_);
    cl_uint position = 0;
    const auto set_buffer = [&](const void* address) {
      const Queue::Place place = queue_->find(address).value_or(Queue::Place{});
      api.set_argument(function_.get(), position++, sizeof(cl_mem), static_cast<const void*>(&place.buffer));
      return place.offset;
    };
    const ir::Bits* next = launch.values.data();
    for (const ir::Parameter& parameter : kernel().parameters) {
      for (const ir::Value value : parameter.values) {
        const ir::Type type = kernel().type(value);
        const ir::Bits bits = type.is_pointer() ? set_buffer(std::bit_cast<void*>(*next++)) : *next++;
        if (std::exchange(numbers_[position], bits) != bits)
          api.set_argument(function_.get(), position, type.is_pointer() ? sizeof bits : type.size(), &bits);
        ++position;
      }
    }
    set_buffer(failure);
    const std::array<std::size_t, 3> block{static_cast<std::size_t>(kernel().threads), 1, 1};
    std::array<std::size_t, 3> all{};
    std::ranges::transform(launch.grid, block, all.begin(), std::multiplies());
    api.launch(queue_->handle(), function_.get(), 3, nullptr, all.data(), block.data(), 0, nullptr, nullptr);
  }

  Queue* queue_;
  Owned<cl_kernel> function_;
  mutable std::mutex mutex_;
  mutable std::vector<std::optional<ir::Bits>> numbers_;  // that the kernel has, by position
};

class OpenClDevice final : public Device {
 public:
  OpenClDevice(Facts given, cl_device_id device) : Device(std::move(given)), device_(device), queue_(device) {
    if ((fact_of<cl_device_fp_config>(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0)
      options_ += " -cl-fp32-correctly-rounded-divide-sqrt";
  }

  Buffer allocate(std::int64_t size) override { return queue_.allocate(size); }
  Buffer scratch(std::int64_t size, Stream /*stream*/) override { return queue_.borrow(size); }
  Buffer allocate_array(std::int64_t size) override { return Device::allocate(size); }
  [[nodiscard]] bool reaches(const void* address) const override { return queue_.find(address).has_value(); }

  void upload(void* to, const void* from, std::int64_t size, Stream /*stream*/) override {
    queue_.copy(to, from, size);
  }
  void synchronize(Stream /*stream*/) override { queue_.finish(); }

 private:
  void check_fits(const ir::Kernel& kernel) const override {
    const auto most = fact_of<std::size_t>(device_, CL_DEVICE_MAX_WORK_GROUP_SIZE);
    if (std::cmp_greater(kernel.threads, most))
      throw value_error("{} has {} threads in a block, but {} allows {}", kernel.name, kernel.threads, facts.name,
                        most);
  }

  std::unique_ptr<Executable> install(ir::Kernel kernel, const std::string& code) override {
    const Loader& api = loader();
    const auto* bytes = reinterpret_cast<const unsigned char*>(code.data());
    const std::size_t size = code.size();
    const Program program =
        built(code.starts_with("\x03\x02\x23\x07")  // SPIR-V's magic number
                  ? api.from_module.make(api.release_program, queue_.context(), code.data(), size)
                  : api.from_binary.make(api.release_program, queue_.context(), 1, &device_, &size, &bytes, nullptr));
    return std::make_unique<OpenClExecutable>(std::move(kernel), program, *this, queue_);
  }

  [[nodiscard]] Program built(Program program) const {
    if (loader().build.unchecked(program.get(), 1, &device_, options_.c_str(), nullptr, nullptr) == CL_SUCCESS)
      return program;
    throw Error(ErrorKind::compile, text("the driver of {} failed to build a kernel:\n{}", facts.name,
                                         loader().build_info.words(program.get(), device_, CL_PROGRAM_BUILD_LOG)));
  }

  [[nodiscard]] Program program_of(const std::string& source) const {
    const Loader& api = loader();
    const char* letters = source.c_str();
    if (!facts.target.has("spirv"))
      return api.from_source.make(api.release_program, queue_.context(), 1, &letters, nullptr);
    const std::string module = stripped(compile_spirv(source));
    return api.from_module.make(api.release_program, queue_.context(), module.data(), module.size());
  }

  std::string compile_source(const std::string& source) override {
    const std::string recipe = text("{} {} {} {} {}\n{}", facts.target.name, facts.model,
                                    loader().device_info.words(device_, CL_DEVICE_VERSION),
                                    loader().device_info.words(device_, CL_DRIVER_VERSION), options_, source);
    return cached(recipe, [&] {
      const Program program = built(program_of(source));
      std::string binary(loader().program_info.list<std::size_t>(program.get(), CL_PROGRAM_BINARY_SIZES).at(0), '\0');
      char* place = binary.data();
      loader().program_info(program.get(), CL_PROGRAM_BINARIES, sizeof place, static_cast<void*>(&place), nullptr);
      return binary;
    });
  }

  cl_device_id device_;
  Queue queue_;
  std::string options_ = "-w";
};

}  // namespace

std::unique_ptr<Device> open(std::int64_t ordinal) {
  if (ordinal < 0 || ordinal >= device_count())
    throw value_error("there is no device opencl:{}; this machine has {} OpenCL devices", ordinal, device_count());
  cl_device_id device = all_devices()[ordinal];
  Device::Facts facts{text("opencl:{}", ordinal),
                      "cpu",
                      loader().device_info.words(device, CL_DEVICE_NAME),
                      "",
                      target_of(device),
                      static_cast<int>(fact_of<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS)),
                      static_cast<std::int64_t>(fact_of<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_CACHE_SIZE))};
  return std::make_unique<OpenClDevice>(std::move(facts), device);
}

}  // namespace bitlathe::opencl
