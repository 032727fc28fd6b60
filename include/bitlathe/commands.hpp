#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "bitlathe/array.hpp"

namespace bitlathe {

namespace queue {
struct Job;
class CommandList;
}  // namespace queue

// One submission. Copies are cheap, and dropping them cancels nothing.
class Event {
 public:
  explicit Event(std::shared_ptr<queue::Job> job) : job_(std::move(job)) {}

  // Each throws what the work, or any that it came `after`, has thrown. The second says whether it is done.
  void wait() const;
  [[nodiscard]] bool wait_for(double seconds) const;

  [[nodiscard]] bool done() const;

  // From the submission to its end, or to now.
  [[nodiscard]] double elapsed_ms() const;
  [[nodiscard]] bool missed_deadline() const;

  [[nodiscard]] const std::shared_ptr<queue::Job>& job() const { return job_; }

 private:
  std::shared_ptr<queue::Job> job_;
};

// For one submission, an array takes the place of one with the same type, shape and strides, and of all views of it.
struct Binding {
  ArrayView recorded;
  ArrayView replacement;
};

struct SubmitOptions {
  int priority = 0;                        // the higher goes first
  std::optional<double> deadline_ms = {};  // from now
  std::vector<Event> after = {};
  std::vector<Binding> bind = {};
  Stream stream = nullptr;  // whose work so far comes first
};

// Recorded matmuls, kernels and models of one device. Copies are cheap, and threads may share one.
class Commands {
 public:
  // What `calls` does on this thread is checked and noted, but not run. Its arrays must outlive the submissions.
  static Commands record(std::string_view device, const std::function<void()>& calls);

  explicit Commands(std::shared_ptr<queue::CommandList> list) : list_(std::move(list)) {}

  [[nodiscard]] std::size_t size() const;

  // Returns at once.
  [[nodiscard]] Event submit(const SubmitOptions& options = {}) const;

  [[nodiscard]] const queue::CommandList& list() const { return *list_; }

 private:
  std::shared_ptr<queue::CommandList> list_;
};

// Writes what the queues and the tiers do during `work`, as a file that Perfetto opens.
void trace(const std::filesystem::path& path, const std::function<void()>& work);

}  // namespace bitlathe
