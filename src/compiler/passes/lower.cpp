#include <array>
#include <span>
#include <string_view>

#include "base/support/environment.hpp"
#include "base/support/text.hpp"
#include "compiler/ir/print.hpp"
#include "compiler/ir/verify.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(ir::Kernel&, const Target&);
};

constexpr std::array<Pass, 11> on_tiles{{
    {"check_aliases", check_aliases},
    {"remove_dead_code", remove_dead_code},
    {"check_tiles", check_tiles},
    {"share_statements", share_statements},
    {"find_alignments", find_alignments},
    {"fuse_strips", fuse_strips},
    {"infer_layouts", infer_layouts},
    {"plan_pipelines", plan_pipelines},
    {"reuse_memory", reuse_memory},
    {"place_barriers", place_barriers},
    {"lower_tiles", lower_tiles},
}};

constexpr std::array<Pass, 7> on_threads{{
    {"find_accesses", find_accesses},
    {"select_instructions", select_instructions},
    {"split_vectors", split_vectors},
    {"merge_common_values", merge_common_values},
    {"hoist_addresses", hoist_addresses},
    {"remove_dead_code", remove_dead_code},
    {"plan_memory", plan_memory},
}};

bool tells_threads_apart(const ir::Kernel& kernel) {
  return has(kernel.body, [&](const ir::Op& op) {
    return op.code == ir::OpCode::thread_index || (op.code == ir::OpCode::call && kernel.callee(op).whole_warp);
  });
}

void run(std::span<const Pass> passes, ir::Kernel& kernel, const Target& target) {
  for (const Pass& pass : passes) {
    pass.run(kernel, target);
    if (logging_ir()) log(text("after {}:\n{}", pass.name, ir::print(kernel)));
  }
}

}  // namespace

void lower(ir::Kernel& kernel, const Target& target) {
  ir::verify(kernel);
  if (has_tiles(kernel.body) || (kernel.threads > 1 && !tells_threads_apart(kernel))) {
    run(on_tiles, kernel, target);
  } else {
    for (ir::Parameter& parameter : kernel.parameters) parameter.aligned = false;
  }
  run(on_threads, kernel, target);
  ir::verify(kernel);
  if (target.has_float64) return;
  walk(kernel.body, [&](const ir::Op& op) {
    if (op.result && kernel.type(*op.result).dtype == DType::float64)
      throw compile_error(op.where, text("this needs float64, which this {} device lacks", target.name));
  });
}

}  // namespace bitlathe::passes
