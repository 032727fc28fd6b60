#include <algorithm>

#include "codegen/codegen.hpp"
#include "ir/print.hpp"
#include "runtime/cache.hpp"
#include "runtime/opencl/opencl.hpp"
#include "runtime/opencl/visit.hpp"
#include "support/error.hpp"

namespace bitlathe::opencl {
namespace {

using Program = Owned<cl_program>;

constexpr const char* host_memory = "cpu";  // where the arrays of a call are
constexpr int cpu_vector_size = 64;

class OpenClExecutable final : public Executable {
 public:
  OpenClExecutable(ir::Kernel lowered, const Program& program, Queue& queue)
      : Executable(std::move(lowered), host_memory),
        queue_(&queue),
        function_(
            loader().create_kernel.make(loader().release_kernel, program.get(), codegen::symbol_of(kernel()).c_str())) {
    walk(kernel().body, [&](const ir::Op& op) {
      if (op.code == ir::OpCode::assertion) assertions_.push_back(&op);
      prints_ |= op.code == ir::OpCode::print;
    });
  }

 private:
  // A kernel's arguments are its own state until it is queued.
  void enqueue(const Launch& launch, const Visit& visit, cl_mem failure) const {
    const std::scoped_lock lock(mutex_);
    cl_uint position = 0;
    const auto set = [&](std::size_t size, const void* value) {
      loader().set_argument(function_.get(), position++, size, value);
    };
    const ir::Bits* next = launch.values.data();
    for (std::size_t i = 0; i < kernel().parameters.size(); ++i) {
      for (const ir::Value value : kernel().parameters[i].values) {
        const ir::Bits* bits = next++;
        if (!kernel().type(value).is_pointer()) {
          set(kernel().type(value).size(), bits);
          continue;
        }
        const Queue::Place place = visit.place_of(launch.array(i));
        set(sizeof(cl_mem), static_cast<const void*>(&place.buffer));
        set(sizeof place.offset, &place.offset);
      }
    }
    set(sizeof(cl_mem), static_cast<const void*>(&failure));
    const std::array<std::size_t, 3> block{static_cast<std::size_t>(kernel().threads), 1, 1};
    std::array<std::size_t, 3> all{};
    std::ranges::transform(launch.grid, block, all.begin(), std::multiplies());
    loader().launch(queue_->handle(), function_.get(), 3, nullptr, all.data(), block.data(), 0, nullptr, nullptr);
  }

  void start(Launch& launch, Stream /*stream*/) const override {
    const Visit visit(*queue_, kernel(), launch);
    std::int32_t failed = 0;
    const Buffer failure = assertions_.empty() ? nullptr : queue_->borrow(sizeof failed);
    if (failure) queue_->copy(failure.get(), &failed, sizeof failed);
    enqueue(launch, visit, queue_->find(failure.get()).value_or(Queue::Place{}).buffer);
    if (failure) queue_->copy(&failed, failure.get(), sizeof failed);
    if (prints_) queue_->finish();
    if (failed > 0) throw Error(ErrorKind::value, ir::failure_of(*assertions_.at(failed - 1)));
    visit.end();
  }

  Queue* queue_;
  Owned<cl_kernel> function_;
  std::vector<const ir::Op*> assertions_;
  bool prints_ = false;
  mutable std::mutex mutex_;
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

  void upload(void* to, const void* from, std::int64_t size, Stream /*stream*/) override {
    queue_.copy(to, from, size);
  }
  void synchronize(Stream /*stream*/) override { queue_.finish(); }

 private:
  void check_fits(const ir::Kernel& kernel) const {
    const auto most = fact_of<std::size_t>(device_, CL_DEVICE_MAX_WORK_GROUP_SIZE);
    if (std::cmp_greater(kernel.threads, most))
      throw value_error("{} has {} threads in a block, but {} allows {}", kernel.name, kernel.threads, facts.name,
                        most);
    if (fact_of<cl_device_fp_config>(device_, CL_DEVICE_DOUBLE_FP_CONFIG) != 0) return;
    walk(kernel.body, [&](const ir::Op& op) {
      if (op.result && kernel.type(*op.result).dtype == DType::float64)
        throw compile_error(op.where, text("this needs float64, which {} lacks", facts.name));
    });
  }

  std::unique_ptr<Executable> load(const Request& request) override {
    ir::Kernel kernel = request.lowered(facts.target);
    check_fits(kernel);
    const std::string binary = binary_for(kernel).code;
    const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
    const std::size_t size = binary.size();
    const Program program = built(
        loader().from_binary.make(loader().release_program, queue_.context(), 1, &device_, &size, &bytes, nullptr));
    return std::make_unique<OpenClExecutable>(std::move(kernel), program, queue_);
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

bool takes_spirv(cl_device_id device) {
  std::size_t size = 0;  // a driver for OpenCL 1.2 does not know the question
  return loader().device_info.unchecked(device, CL_DEVICE_IL_VERSION, 0, nullptr, &size) == CL_SUCCESS &&
         loader().device_info.words(device, CL_DEVICE_IL_VERSION).find("SPIR-V") != std::string::npos;
}

}  // namespace

std::unique_ptr<Device> open(std::int64_t ordinal) {
  if (ordinal < 0 || ordinal >= device_count())
    throw value_error("there is no device opencl:{}; this machine has {} OpenCL devices", ordinal, device_count());
  cl_device_id device = all_devices()[ordinal];
  const Target* forced = forced_target(Family::opencl);
  Device::Facts facts{text("opencl:{}", ordinal),
                      host_memory,
                      loader().device_info.words(device, CL_DEVICE_NAME),
                      forced != nullptr ? *forced : target_named("opencl"),
                      static_cast<int>(fact_of<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS)),
                      static_cast<std::int64_t>(fact_of<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_CACHE_SIZE))};
  if (facts.target.has("spirv") && !takes_spirv(device))
    throw system_error("BITLATHE_TARGET is spirv, but {} ({}) takes no SPIR-V", facts.name, facts.model);
  facts.target.shared_limit = std::min(static_cast<std::int64_t>(fact_of<cl_ulong>(device, CL_DEVICE_LOCAL_MEM_SIZE)),
                                       facts.target.shared_limit);
  if (fact_of<cl_device_type>(device, CL_DEVICE_TYPE) == CL_DEVICE_TYPE_CPU) {
    facts.target.vector_size = cpu_vector_size;
    facts.target.features.emplace_back("on_cpu");
  }
  return std::make_unique<OpenClDevice>(std::move(facts), device);
}

}  // namespace bitlathe::opencl
