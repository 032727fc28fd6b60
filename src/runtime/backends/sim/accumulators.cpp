#include "runtime/backends/sim/accumulators.hpp"

#include <algorithm>

#include "runtime/backends/sim/memory.hpp"
#include "runtime/backends/sim/warp.hpp"

namespace bitlathe::sim {

using ir::Effect;
using ir::OpCode;

void Accumulators::restart() { ended_ = committed_ = started_ = std::max(started_, committed_); }

Accumulators::Count Accumulators::needed_by(const Step& step, std::size_t operand) const {
  const auto first = registers_.begin() + step.operands[operand];
  return *std::max_element(first, first + register_count(kernel_->type(step.op->operands[operand])));
}

void Accumulators::follow(const Step& step, ir::Bits address) {
  const ir::Op& op = *step.op;
  const Effect effect = op.code == OpCode::call ? kernel_->callee(op).effect : Effect::none;
  if (effect == Effect::async_mma) started_ = committed_ + 1;
  if (effect == Effect::mma_commit) ++committed_;
  if (effect == Effect::mma_wait) ended_ = std::max(ended_, committed_ - kernel_->callee(op).pending);
  if (started_ <= ended_) return;

  Count needed = effect == Effect::async_mma ? started_ : 0;
  for (std::size_t i = 0; i < op.operands.size(); ++i) needed = std::max(needed, needed_by(step, i));
  const bool is_access = op.code == OpCode::load || op.code == OpCode::store;
  const bool is_local = is_access && kernel_->type(op.operands[0]).space == ir::Space::local;
  for (int byte = 0; is_local && byte < step.type.size(); byte += 4) {
    Count& word = words_[address + byte];
    word = needed = op.code == OpCode::store ? needed : std::max(needed, word);
  }
  const bool only_moves = is_local || op.code == OpCode::bitcast || op.code == OpCode::vector ||
                          op.code == OpCode::extract || op.code == OpCode::select ||
                          (op.code == OpCode::call && kernel_->callee(op).body.ops.empty());
  if (needed > ended_ && !only_moves && effect != Effect::async_mma)
    throw Fault{"race: this uses the accumulator of a wgmma that has not been waited for"};
  if (op.result) std::fill_n(registers_.begin() + step.result, register_count(step.type), needed);
}

}  // namespace bitlathe::sim
