#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/cuda/block_cache.hpp"
#include "runtime/backends/cuda/capture.hpp"
#include "runtime/backends/cuda/context.hpp"
#include "runtime/backends/cuda/cuda.hpp"
#include "runtime/backends/cuda/reservation.hpp"
#include "runtime/hardware/cuda_driver.hpp"

namespace bitlathe::cuda {
namespace {

constexpr int out_of_memory = 2;               // CUresult
constexpr int not_ready = 600;                 // CUresult
constexpr unsigned untimed = 2;                // CUevent_flags
constexpr int highest_priority = -100;         // the driver clamps it
constexpr unsigned non_blocking = 1;           // CUstream_flags
constexpr int max_dynamic_shared = 8;          // CUfunction_attribute
constexpr int shared_carveout = 9;             // CUfunction_attribute
constexpr int programmatic_serialization = 6;  // CUlaunchAttributeID
constexpr int release_threshold = 4;           // CUmemPool_attribute
constexpr std::int64_t max_grid_height = 65535;
constexpr std::uintptr_t per_thread_stream = 2;  // CU_STREAM_PER_THREAD
constexpr std::int64_t pinned_size = 2 << 20;
constexpr std::int64_t kept_scratch = 256 << 20;
constexpr std::int64_t largest_graph_scratch = 32 << 20;  // that a graph holds on to

thread_local bool is_own_capture = false;  // whose maker keeps the weights

// Every map counts columns in units of 8 bytes, which allows the widest boxes.
void encode(const ir::TensorMap& map, const BoundLaunch& launch, EncodedMap& encoded) {
  constexpr int uint64_elements = 4;                      // CUtensorMapDataType
  constexpr int promote_128 = 2;                          // CUtensorMapL2promotion
  const int swizzle = std::bit_width(map.swizzle / 32U);  // CUtensorMapSwizzle: none, 32, 64, 128
  const ArrayView& array = launch.array(map.parameter);
  const std::uint64_t row_size = array.shape.back() * size_of(array.dtype);
  std::array<std::uint64_t, 4> extents{row_size / 8, 1, 1, 1};
  std::array<std::uint64_t, 3> strides{row_size, row_size, row_size};
  for (int outer = 1; outer < std::ssize(array.shape); ++outer) {
    extents.at(outer) = array.shape.rbegin()[outer];
    if (extents.at(outer) > 1) strides.at(outer - 1) = array.strides.rbegin()[outer] * size_of(array.dtype);
  }
  const std::uint64_t rows = map.axes == 2 ? std::min<std::uint64_t>(map.box_rows, extents[1]) : map.box_rows;
  const std::array<unsigned, 4> box{map.box_size / 8U, static_cast<unsigned>(rows), 1, 1};
  const std::array<unsigned, 4> steps{1, 1, 1, 1};
  driver().encode_map(&encoded, uint64_elements, map.axes, array.data, extents.data(), strides.data(), box.data(),
                      steps.data(), 0, swizzle, promote_128, 0);
}

// PTX says in a comment which release made it.
std::string origin_of(const std::string& code) {
  const std::size_t at = code.find("Cuda compilation tools");
  return at == std::string::npos
             ? "a cubin"
             : "the code of " + code.substr(at, code.find_first_of(std::string("\n\0", 2), at) - at);
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(ir::Kernel lowered, const std::string& code, const Device& device, Handle context)
      : Executable(std::move(lowered), device.facts.memory),
        context_(context),
        facts_(&device.facts),
        overlaps_(device.facts.target.has("sm_90") && kernel().has_dependent_launch_wait) {
    const Entered entered(context_);
    Handle module = nullptr;  // never unloaded: a captured graph may run it at any time
    if (const int status = driver().load_module.unchecked(&module, code.c_str()); status != 0) {
      check(status, text("loading {} into a driver for CUDA {}", origin_of(code), driver_version()));
    }
    driver().module_function(&function_, module, codegen::symbol_of(kernel()).c_str());
    driver().set_function_attribute(function_, max_dynamic_shared, static_cast<int>(shared_size(Occupancy::over_half)));
    if (overlaps_)
      driver().set_function_attribute(function_, shared_carveout, 100);  // kernels that share an SM must agree on it
  }

 private:
  // A multiprocessor has a KiB more than a block may take, and each block needs one for itself. A large cluster must be
  // able to double up, as it lies within one group of multiprocessors.
  [[nodiscard]] std::int64_t shared_size(Occupancy occupancy) const {
    const std::int64_t half = (facts_->target.shared_limit + 1024) / 2 - 1024;
    if (occupancy == Occupancy::any || !overlaps_ || kernel().cluster > 2) return kernel().shared_size;
    return std::max<std::int64_t>(kernel().shared_size, occupancy == Occupancy::over_half ? half + 128 : half / 4 * 3);
  }

  // It may start before its predecessor ends if all that it touches until then is already in place, or is its alone.
  [[nodiscard]] bool may_overlap(const BoundLaunch& launch) const {
    return overlaps_ && std::ranges::equal(kernel().parameters, launch.arguments,
                                           [](const ir::Parameter& parameter, const Argument& argument) {
                                             return !parameter.used_early ||
                                                    (argument.settled && (!parameter.written || argument.exclusive));
                                           });
  }

  void start(BoundLaunch& launch, Stream stream) const override {
    const auto [x, y, z] = launch.grid;
    if (std::max(y, z) > max_grid_height) {
      throw value_error("{} has the grid {}, but on CUDA only its first axis may pass {}", kernel().name,
                        bracketed(launch.grid), max_grid_height);
    }
    LaunchAttribute overlap{programmatic_serialization, {1}};
    const LaunchConfig config{
        {static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)},
        {static_cast<unsigned>(kernel().threads), 1, 1},
        static_cast<unsigned>(shared_size(x * y * z <= facts_->processors ? launch.occupancy : Occupancy::any)),
        stream,
        &overlap,
        may_overlap(launch) ? 1U : 0U};
    std::vector<void*> addresses(value_count());
    for (std::size_t i = 0; i < addresses.size(); ++i) addresses[i] = &launch.values[i];
    const Entered entered(context_);
    std::vector<EncodedMap> maps(kernel().tensor_maps.size());
    for (std::size_t i = 0; i < maps.size(); ++i) {
      encode(kernel().tensor_maps[i], launch, maps[i]);
      addresses.push_back(&maps[i]);
    }
    driver().launch(&config, function_, addresses.data(), nullptr);
  }

  Handle context_;
  const Device::Facts* facts_;
  bool overlaps_;
  Handle function_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(Hardware card, int ordinal) : Device(Facts::of(std::move(card))) {
    driver().device(&device_, ordinal);
    driver().retain_context(&context_, device_);
    int has_pools = 0;
    driver().device_attribute.unchecked(&has_pools, has_memory_pools, device_);
    without_pools_ = has_pools == 0;
  }

  [[nodiscard]] bool can_compile() const override {
    return has_compiler(facts.architecture, facts.target.architecture());
  }

  Buffer allocate(std::int64_t size) override {
    const Entered entered(context_);
    captured_memory_.release_orphans();
    void* memory = nullptr;
    check_room(driver().allocate.unchecked(&memory, std::max<std::int64_t>(size, 1)), size);
    return {memory, [this](void* address) {
              const Entered again(context_);
              driver().free.unchecked(address);
            }};
  }

  Buffer scratch(std::int64_t size, Stream stream) override {
    const Entered entered(context_);
    // A pool would put nodes of its own between a graph's kernels, so that none could start before the last has ended.
    const bool is_captured = capture_on(stream).has_value();
    if (without_pools_ || (is_captured && size <= largest_graph_scratch)) return blocks_.take(size, stream);
    if (!is_captured) blocks_.trim();
    void* memory = take(scratch_pool_, size, stream);
    return {memory, [this, stream](void* address) {
              const Entered again(context_);
              driver().free_async.unchecked(address, stream);
            }};
  }

  Buffer reserve(std::int64_t size) override {
    int is_possible = 0;
    driver().device_attribute.unchecked(&is_possible, has_virtual_memory, device_);
    if (is_possible == 0) return nullptr;
    auto reservation = std::make_shared<Reservation>(context_, device_, size);
    return {reservation->address(), Reserved{reservation}};
  }

  void commit(const Buffer& reserved, std::int64_t first_bytes) override {
    check_room(std::get_deleter<Reserved>(reserved)->reservation->commit(first_bytes), first_bytes);
  }

  std::int64_t free_memory() override {
    const Entered entered(context_);
    std::size_t free = 0;
    std::size_t total = 0;
    driver().memory_sizes(&free, &total);
    return static_cast<std::int64_t>(free);
  }

  [[nodiscard]] std::int64_t tight_unit() const override { return without_pools_ ? 1 : 32 << 20; }  // as measured

  Buffer allocate_tightly(std::int64_t size) override {
    if (without_pools_) return allocate(size);
    const Entered entered(context_);
    Buffer buffer(take(tight_pool_, size, thread_stream()), [this](void* address) {
      const Entered again(context_);
      driver().free_async.unchecked(address, thread_stream());
      driver().synchronize.unchecked(thread_stream());
    });
    synchronize(thread_stream());
    return buffer;
  }

  void upload(void* to, const void* from, std::int64_t size, Stream stream) override {
    copy(size, stream, [&](void* pinned, std::int64_t start, std::int64_t count) {
      std::memcpy(pinned, static_cast<const std::byte*>(from) + start, count);
      driver().upload(static_cast<std::byte*>(to) + start, pinned, count, stream);
      driver().synchronize(stream);
    });
  }

  void download(void* to, const void* from, std::int64_t size, Stream stream) override {
    copy(size, stream, [&](void* pinned, std::int64_t start, std::int64_t count) {
      driver().download(pinned, static_cast<const std::byte*>(from) + start, count, stream);
      driver().synchronize(stream);
      std::memcpy(static_cast<std::byte*>(to) + start, pinned, count);
    });
  }

  void queue_copy(void* to, const void* from, std::int64_t size, Stream stream) override {
    const Entered entered(context_);
    driver().copy(to, from, size, stream);
  }

  bool is_capturing(Stream stream) override {
    const Entered entered(context_);
    int status = 0;
    driver().is_capturing(stream, &status);
    return status != 0;
  }

  void keep_for_capture(const Buffer& memory, Stream stream) override {
    if (const std::optional<Capture> capture = is_own_capture ? std::nullopt : capture_on(stream)) {
      const Entered entered(context_);
      captured_memory_.keep(memory, capture->graph);
    }
  }

  [[nodiscard]] std::string sysfs_folder() const override {
    std::array<char, 32> letters{};
    if (driver().bus_address.unchecked(letters.data(), letters.size(), device_) != 0) return {};
    return "/sys/bus/pci/devices/" + normalized(letters.data());
  }

  Buffer allocate_pinned(std::int64_t size) override {
    const Entered entered(context_);
    void* memory = nullptr;
    if (driver().allocate_pinned.unchecked(&memory, size) != 0)
      throw system_error("the host cannot pin {} more bytes for {}; free some RAM, or lower host_limit if you gave one",
                         size, facts.name);
    return {memory, [this](void* address) {
              const Entered again(context_);
              driver().free_pinned.unchecked(address);
            }};
  }

  void queue_upload(void* to, const void* from, std::int64_t size, Stream stream) override {
    const Entered entered(context_);
    driver().upload(to, from, size, stream);
  }

  void queue_download(void* to, const void* from, std::int64_t size, Stream stream) override {
    const Entered entered(context_);
    driver().download(to, from, size, stream);
  }

  [[nodiscard]] bool has_streams() const override { return true; }

  Buffer new_stream(bool urgent) override {
    const Entered entered(context_);
    return made(driver().create_ranked_stream, driver().destroy_stream, non_blocking, urgent ? highest_priority : 0);
  }

  bool is_idle(Stream stream) override { return is_ready(driver().query_stream, stream); }
  bool has_passed(const Mark& mark) override { return !mark || is_ready(driver().query_event, mark.get()); }

  Mark mark(Stream stream) override {
    const Entered entered(context_);
    Mark event = made(driver().create_event, driver().destroy_event, untimed);
    driver().record_event(event.get(), stream);
    return event;
  }

  void wait_for(const Mark& mark) override {
    const Entered entered(context_);
    if (mark) driver().finish_event(mark.get());
  }

  void follow(Stream stream, const Mark& mark) override {
    if (!mark) return;
    const Entered entered(context_);
    driver().await_event(stream, mark.get(), 0);
  }

  Moment moment(Stream stream) override {
    const Entered entered(context_);
    return [this, earlier = reading(), event = timed_event(stream)] {
      const Entered again(context_);
      driver().finish_event(event.get());
      return earlier.time + std::chrono::duration_cast<Clock::duration>(between(earlier.event, event));
    };
  }

  Stream thread_stream() override { return std::bit_cast<Stream>(per_thread_stream); }

  void synchronize(Stream stream) override {
    const Entered entered(context_);
    refuse_capture(stream);
    driver().synchronize(stream);
  }

  std::function<void(Stream)> record(std::function<void(Stream)> enqueue) override {
    const Entered entered(context_);
    const Buffer stream = made(driver().create_stream, driver().destroy_stream, non_blocking);
    return [this, instance = captured(enqueue, stream.get())](Stream on) {
      const Entered again(context_);
      driver().launch_graph(instance.get(), on);
    };
  }

  // The work is captured once, and the graph replayed between two events.
  double time(const std::function<void(Stream)>& enqueue) override {
    const Entered entered(context_);
    const Driver& api = driver();
    const Buffer stream = made(api.create_stream, api.destroy_stream, 0U);
    const Buffer instance = captured(enqueue, stream.get());
    api.launch_graph(instance.get(), stream.get());  // keeps the device busy while the timed one is queued
    const Buffer before = timed_event(stream.get());
    api.launch_graph(instance.get(), stream.get());
    const Buffer after = timed_event(stream.get());
    api.synchronize(stream.get());
    return between(before, after).count();
  }

 private:
  struct Reserved {
    std::shared_ptr<Reservation> reservation;
    void operator()(void* /*address*/) { reservation = nullptr; }
  };

  struct Pool {
    std::uint64_t kept;  // bytes that it holds on to when idle
    std::once_flag made = {};
    Handle handle = nullptr;
  };

  // An event, and the host's time for it.
  struct Reading {
    Buffer event;
    Clock::time_point time;
  };

  // A recent one, as the clocks drift and the driver gives a difference in single precision.
  Reading reading() {
    const std::scoped_lock lock(mutex_);
    if (!reading_.event || Clock::now() - reading_.time > std::chrono::seconds(1)) {
      const Buffer idle = new_stream(true);
      reading_.event = timed_event(idle.get());
      driver().finish_event(reading_.event.get());
      reading_.time = Clock::now();
    }
    return reading_;
  }

  static Buffer timed_event(Stream stream) {
    Buffer event = made(driver().create_event, driver().destroy_event, 0U);
    driver().record_event(event.get(), stream);
    return event;
  }

  static Seconds between(const Buffer& before, const Buffer& after) {
    float milliseconds = 0;
    driver().elapsed(&milliseconds, before.get(), after.get());
    return Seconds(milliseconds / 1e3);
  }

  void* take(Pool& pool, std::int64_t size, Stream stream) {
    std::call_once(pool.made, [&] {
      const PoolProperties properties{.device = device_};
      driver().create_pool(&pool.handle, &properties);
      driver().set_pool_attribute(pool.handle, release_threshold, &pool.kept);
    });
    void* memory = nullptr;
    check_room(driver().allocate_async.unchecked(&memory, std::max<std::int64_t>(size, 1), pool.handle, stream), size);
    return memory;
  }

  std::unique_ptr<Executable> install(ir::Kernel kernel, const std::string& code) override {
    return std::make_unique<CudaExecutable>(std::move(kernel), code, *this, context_);
  }

  std::string compile_source(const std::string& source) override {
    return compile(source, facts.architecture, facts.target.architecture()).code;
  }

  template <typename Create, typename Destroy, typename... Arguments>
  static Buffer made(const Create& create, const Destroy& destroy, Arguments... arguments) {
    Handle handle = nullptr;
    create(&handle, arguments...);
    return Buffer(handle, destroy.unchecked);
  }

  static Buffer captured(const std::function<void(Stream)>& enqueue, Stream stream) {
    const Driver& api = driver();
    api.begin_capture(stream, relaxed_capture);
    try {
      is_own_capture = true;
      enqueue(stream);
      is_own_capture = false;
    } catch (...) {
      is_own_capture = false;
      if (Handle part = nullptr; api.end_capture.unchecked(stream, &part) == 0) api.destroy_graph.unchecked(part);
      throw;
    }
    const Buffer graph = made([&](Handle* handle) { api.end_capture(stream, handle); }, api.destroy_graph);
    return made(api.instantiate_graph, api.destroy_instance, graph.get(), 0ULL);
  }

  bool is_ready(const Function<Handle>& query, Handle handle) {
    const Entered entered(context_);
    const int status = query.unchecked(handle);
    if (status != not_ready) check(status, "queued work");
    return status == 0;
  }

  void check_room(int status, std::int64_t size) const {
    if (status == out_of_memory) throw system_error("{} has no room for {} bytes", facts.name, size);
    check(status, "an allocation");
  }

  void refuse_capture(Stream stream) {
    if (is_capturing(stream))
      throw value_error("weights cannot be made, moved or decoded while a CUDA graph is being captured; do that first");
  }

  // The driver stages pageable memory for one thread at a time, so each copy borrows a pinned buffer of its own.
  template <typename Copy>
  void copy(std::int64_t size, Stream stream, const Copy& copy_run) {
    const Entered entered(context_);
    refuse_capture(stream);
    if (size == 0) driver().synchronize(stream);
    const Buffer pinned = borrow_pinned();
    for (std::int64_t start = 0; start < size; start += pinned_size)
      copy_run(pinned.get(), start, std::min(pinned_size, size - start));
  }

  Buffer borrow_pinned() {
    void* memory = nullptr;
    if (const std::scoped_lock lock(mutex_); !idle_pinned_.empty()) {
      memory = idle_pinned_.back();
      idle_pinned_.pop_back();
    }
    if (memory == nullptr) driver().allocate_pinned(&memory, pinned_size);
    return {memory, [this](void* address) {
              const std::scoped_lock lock(mutex_);
              idle_pinned_.push_back(address);
            }};
  }

  int device_ = 0;
  Handle context_ = nullptr;
  Pool scratch_pool_{kept_scratch};
  Pool tight_pool_{0};
  bool without_pools_ = false;
  BlockCache blocks_{*this, kept_scratch};
  CapturedMemory captured_memory_;
  std::mutex mutex_;
  std::vector<void*> idle_pinned_;
  Reading reading_;
};

}  // namespace

std::unique_ptr<Device> open(std::int64_t ordinal) {
  return std::make_unique<CudaDevice>(cuda_card(ordinal), static_cast<int>(ordinal));
}

}  // namespace bitlathe::cuda
