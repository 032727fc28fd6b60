#pragma once

#include "runtime/executable.hpp"
#include "runtime/request.hpp"

namespace bitlathe {

// A function of kernels/ that gives a size, compiled for the host. So a planner repeats none of a kernel's constants.
class Formula final : Executable {
 public:
  explicit Formula(const Request& request)
      : Executable(lang::elaborate({lang::library_source(request.module)}, request.name, request.constants,
                                   target_named("cuda:sm_90"), lang::Portion::formula),
                   "") {}

  std::int64_t operator()(std::initializer_list<std::int64_t> numbers) const {
    return bind({numbers.begin(), numbers.end()}).value_or(BoundLaunch{}).grid[0];
  }

 private:
  void start(BoundLaunch& /*launch*/, Stream /*stream*/) const override {}
};

}  // namespace bitlathe
