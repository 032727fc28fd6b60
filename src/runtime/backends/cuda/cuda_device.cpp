#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "base/support/error.hpp"
#include "runtime/backends/cuda/block_cache.hpp"
#include "runtime/backends/cuda/capture.hpp"
#include "runtime/backends/cuda/context.hpp"
#include "runtime/backends/cuda/cuda.hpp"
#include "runtime/backends/cuda/cuda_executable.hpp"
#include "runtime/backends/cuda/cuda_graph.hpp"
#include "runtime/backends/cuda/reservation.hpp"
#include "runtime/hardware/cuda_driver.hpp"

namespace bitlathe::cuda {
namespace {

constexpr int out_of_memory = 2;                 // CUresult
constexpr int not_ready = 600;                   // CUresult
constexpr unsigned untimed = 2;                  // CUevent_flags
constexpr int highest_priority = -100;           // the driver clamps it
constexpr int release_threshold = 4;             // CUmemPool_attribute
constexpr std::uintptr_t per_thread_stream = 2;  // CU_STREAM_PER_THREAD
constexpr std::int64_t pinned_size = 2 << 20;
constexpr std::int64_t kept_scratch = 256 << 20;
constexpr std::int64_t largest_graph_scratch = 32 << 20;  // that a graph holds on to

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
    if (const std::optional<Capture> capture = is_own_capture() ? std::nullopt : capture_on(stream)) {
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
    const Buffer stream = capture_stream();
    return [this, instance = instance_of(captured(enqueue, stream.get()))](Stream on) {
      const Entered again(context_);
      driver().launch_graph(instance.get(), on);
    };
  }

  std::unique_ptr<KernelGraph> graph_of(std::span<BoundLaunch* const> launches) override {
    return std::make_unique<CudaGraph>(launches, context_);
  }

  // The work is captured once, and the graph replayed between two events.
  double time(const std::function<void(Stream)>& enqueue) override {
    const Entered entered(context_);
    const Driver& api = driver();
    const Buffer stream = made(api.create_stream, api.destroy_stream, 0U);
    const Buffer instance = instance_of(captured(enqueue, stream.get()));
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
