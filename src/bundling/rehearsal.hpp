// A device that runs nothing, and notes which kernels it is asked for. So a bundle gets just what calls will need.
#pragma once

#include <mutex>

#include "ops/matmul/bundled_plans.hpp"
#include "ops/matmul/tuning.hpp"
#include "runtime/bundle/file.hpp"

namespace bitlathe::bundle {

class Rehearsal final : public Device, public PlanChooser {
 public:
  // A plan of `tuned` is taken whatever card it was measured on, if the target allows it.
  Rehearsal(const Target& target, TuningTable tuned);

  Buffer allocate(std::int64_t size) override;
  void upload(void* /*to*/, const void* /*from*/, std::int64_t /*size*/, Stream /*stream*/) override {}
  GpuPlan choose(const PlanQuestion& question) override;

  // Compiles them all. `progress` is told how many are done, and of how many.
  void add_to(Draft& draft, const std::function<void(std::size_t, std::size_t)>& progress);

 private:
  std::unique_ptr<Executable> load(const Request& request) override;

  TuningTable tuned_;
  std::mutex mutex_;
  std::map<Entry, std::string> sources_;
  std::set<std::pair<std::string, std::string>> choices_;
};

}  // namespace bitlathe::bundle
