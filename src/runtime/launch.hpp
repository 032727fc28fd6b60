// Launches as values. Preparing an operation gives a list of them, and needs no device. An eager call runs the list; a
// recording or a compiled model binds it once, and keeps the result; `warmup` and bundles take its kernels.
#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <span>
#include <variant>
#include <vector>

#include "runtime/device.hpp"

namespace bitlathe {

// A kernel for one device, which is compiled when a launch of it is first bound. Threads may share one.
class LazyKernel {
 public:
  explicit LazyKernel(Request wanted) : request(std::move(wanted)) {}

  const Request request;

  const Executable& on(Device& device) const;

 private:
  mutable std::atomic<const Executable*> loaded_ = nullptr;
};

inline std::shared_ptr<const LazyKernel> lazy(Request request) {
  return std::make_shared<const LazyKernel>(std::move(request));
}

using Kernels = std::set<std::shared_ptr<const LazyKernel>>;

// Stands where no kernel can: it moves weights between tiers, or reads a result to decide what follows.
using HostFunction = std::function<void(std::span<const ArrayView> arrays, Stream stream)>;

struct Launch {
  std::variant<std::shared_ptr<const LazyKernel>, HostFunction> callee;
  std::vector<Argument> arguments = {};
  Occupancy occupancy = Occupancy::any;
};

struct LaunchList {
  // An array that lasts while the list runs. It has no address until then, but is aligned as any allocation is.
  ArrayView workspace(DType dtype, Shape shape);

  // Each of `given` makes an Argument, or is an array of such, as a struct's fields are.
  template <typename Callee, typename... Given>
  Launch& add(Callee callee, Given&&... given) {
    Launch& launch = launches.emplace_back();
    launch.callee = std::move(callee);
    launch.arguments.reserve((std::size_t{0} + ... + count_of(given)));
    (put(launch.arguments, std::forward<Given>(given)), ...);
    return launch;
  }

  // The other's launches follow these, and use the same workspace again.
  void append(LaunchList other);

  // For a chain of short kernels with a block for each multiprocessor, where each starts while the one before still
  // runs. Two blocks of one kernel must not share a multiprocessor: it would take twice as long, and so would all that
  // follow, as each takes the places of the last but one. So every other kernel gets more than half of the shared
  // memory.
  void alternate_occupancy();

  [[nodiscard]] Kernels kernels() const;
  [[nodiscard]] bool needs_host() const;  // for a HostFunction, so it cannot become a graph

  std::vector<Launch> launches;
  std::int64_t workspace_size = 0;
  std::vector<std::shared_ptr<const void>> owners;  // of memory that the launches read

 private:
  static std::size_t count_of(const auto& /*one*/) { return 1; }
  template <std::size_t count>
  static std::size_t count_of(const std::array<Argument, count>& /*fields*/) {
    return count;
  }

  static void put(std::vector<Argument>& arguments, Argument one) { arguments.push_back(std::move(one)); }
  template <std::size_t count>
  static void put(std::vector<Argument>& arguments, std::array<Argument, count> fields) {
    std::ranges::move(fields, std::back_inserter(arguments));
  }
};

// Compiles them side by side, or takes them from bundles or the cache.
void load_all(Device& device, const Kernels& kernels);

// Making one loads the kernels, and checks their arguments. A call only starts them, and on the CPU allocates nothing.
// It is for one thread at a time. Unless it is given a workspace, each call takes one from the device.
class BoundList {
 public:
  BoundList(Device& device, LaunchList list, Buffer workspace = nullptr);

  void operator()(Stream stream);

  // Whether a call starts just these launches, as they are: it needs neither the host nor a workspace.
  [[nodiscard]] bool is_fixed() const;
  [[nodiscard]] std::size_t size() const { return steps_.size(); }
  BoundLaunch& operator[](std::size_t i) { return steps_[i].bound; }

  // Changes the arguments of its only launch, which spares making a list anew. If that fails, or returns false as the
  // grid was or has become empty, the list is of no more use.
  template <typename Change>
  [[nodiscard]] bool update(const Change& change) {
    if (steps_.size() != 1) return false;
    BoundLaunch& launch = steps_[0].bound;
    change(std::span(launch.arguments));
    ++revision_;
    return launch.executable->rebind(launch);
  }

  [[nodiscard]] std::int64_t revision() const { return revision_; }

 private:
  struct Step {
    BoundLaunch bound;
    HostFunction on_host;
    std::vector<ArrayView> arrays;                              // for that
    std::vector<std::pair<std::size_t, std::int64_t>> offsets;  // of the arguments that lie in the workspace
  };

  void add(Launch launch);
  void place(void* workspace);

  Device* device_;
  Buffer workspace_;
  std::int64_t scratch_size_ = 0;
  std::int64_t revision_ = 0;
  std::vector<std::shared_ptr<const void>> owners_;
  std::vector<Step> steps_;
};

Work bound_to(Device& device, LaunchList list, Buffer workspace = nullptr);

}  // namespace bitlathe
