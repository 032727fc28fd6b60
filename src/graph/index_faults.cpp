#include "graph/index_faults.hpp"

#include <algorithm>

#include "base/support/error.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::size_t most_pending = 64;

std::vector<std::string> names_of_checks(const Plan& plan, const Point& point) {
  std::vector<std::string> names;
  for (const auto& [count, name] : plan.checked) names.insert(names.end(), count.at(point), name);
  return names;
}

void report_first(const std::int32_t* faults, const std::vector<std::string>& names, std::string_view when) {
  const std::size_t first = std::find(faults, faults + names.size(), 1) - faults;
  if (first < names.size())
    throw value_error("{}an index lies outside the tensor that it picks from, on the way to '{}'", when, names[first]);
}

}  // namespace

void check_indices(const Plan& plan, const Point& point, const void* faults, Device& device, Stream stream) {
  const std::vector<std::string> names = names_of_checks(plan, point);
  std::vector<std::int32_t> found(names.size());
  device.download(found.data(), faults, plan.outputs.back().span.at(point), stream);
  report_first(found.data(), names, "");
}

void DeferredChecks::add(const Plan& plan, const Point& point, const void* faults, Device& device, Stream stream) {
  const std::int64_t size = plan.outputs.back().span.at(point);
  Check check{{}, names_of_checks(plan, point)};
  const auto spare = spare_.extract(check.names.size());
  check.faults = spare ? spare.mapped() : device.allocate_pinned(size);
  device.queue_download(check.faults.get(), faults, size, stream);
  check.mark = device.mark(stream);
  pending_.push_back(std::move(check));
}

void DeferredChecks::report(Device& device, bool waits) {
  while (!pending_.empty() && (waits || pending_.size() >= most_pending || device.has_passed(pending_.front().mark))) {
    device.wait_for(pending_.front().mark);
    const Check check = std::move(pending_.front());
    pending_.pop_front();
    if (spare_.size() < most_pending) spare_.emplace(check.names.size(), check.faults);
    report_first(static_cast<const std::int32_t*>(check.faults.get()), check.names, "in an earlier run, ");
  }
}

}  // namespace bitlathe::graph
