#include <array>
#include <string_view>

#include "ir/print.hpp"
#include "ir/verify.hpp"
#include "passes/passes.hpp"
#include "support/environment.hpp"
#include "support/text.hpp"

namespace bitlathe::passes {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(ir::Kernel&, const Target&);
};

constexpr std::array<Pass, 6> pipeline{{
    {"find_accesses", find_accesses},
    {"select_instructions", select_instructions},
    {"split_vectors", split_vectors},
    {"merge_common_values", merge_common_values},
    {"remove_dead_code", remove_dead_code},
    {"plan_memory", plan_memory},
}};

}  // namespace

void lower(ir::Kernel& kernel, const Target& target) {
  ir::verify(kernel);
  for (const Pass& pass : pipeline) {
    pass.run(kernel, target);
    if (logging_ir()) log(text("after {}:\n{}", pass.name, ir::print(kernel)));
  }
  ir::verify(kernel);
}

}  // namespace bitlathe::passes
