// How a warp calls an instruction: what its effect does, and then its portable body.
#include <algorithm>
#include <utility>

#include "runtime/backends/sim/cluster.hpp"

namespace bitlathe::sim {

using ir::Effect;

bool Warp::may_pass() {
  const Step& wait = (*frames_.back().steps)[frames_.back().next];
  bool ended = true;
  each_lane([&](int lane) {
    ended &= cluster_->phase_barrier(registers(wait.operands[0])[lane]).has_ended(registers(wait.operands[1])[lane]);
  });
  return ended;
}

PhaseBarrier* Warp::carrier(int lane) {
  if (asynchronous_effect_ != Effect::bulk_copy) return nullptr;
  return &cluster_->phase_barrier(registers(asynchronous_call_->operands[0])[lane]);
}

void Warp::note_pending(int lane, bool stores, Pending bytes) {
  if (stores && asynchronous_effect_ == Effect::bulk_copy) {
    carrier(lane)->land(bytes);
  } else if (asynchronous_effect_ == (stores ? Effect::async_copy : Effect::async_mma)) {
    const int warps = cluster_->warps_per_block() * program_->kernel->cluster;
    if (const Access* write =
            stores ? nullptr : bytes.memory->write_since(cluster_->proxy_fenced, warps, bytes.offset, bytes.size))
      throw Fault{"race: wgmma reads what a thread wrote, with no proxy fence in between", *write};
    Queue& queue = (stores ? copies_ : mma_reads_)[lane];
    bytes.group = queue.committed;
    queue.pending.push_back(bytes);
  }
}

// One call has one set of registers, so a loop must not give it new values while its last product is in flight.
void Warp::lend_operand(const Step& step) {
  const ir::Bits* first = registers(step.operands[0]);
  const std::ptrdiff_t count = register_count(program_->kernel->type(step.op->operands[0]));
  LentOperand operand{{first, first + count * width_}, mma_reads_[0].committed};
  if (const auto last = lent_.find(&step); last != lent_.end() && last->second.values != operand.values)
    throw Fault{"race: this operand's registers were set while the previous iteration's wgmma may still read them"};
  lent_.insert_or_assign(&step, std::move(operand));
}

void Warp::apply_effect(const Step& step, int lane) {
  const ir::Instruction& instruction = program_->kernel->callee(*step.op);
  const auto operand = [&](int position) { return registers(step.operands[position])[lane]; };
  const auto drain = [&](Queue& queue, const auto& finish) {
    for (; !queue.pending.empty() && queue.pending[0].group < queue.committed - instruction.pending;
         queue.pending.pop_front()) {
      finish(queue.pending[0]);
    }
  };
  switch (instruction.effect) {
    case Effect::async_commit: ++copies_[lane].committed; break;
    case Effect::mma_commit: ++mma_reads_[lane].committed; break;
    case Effect::async_wait:
      drain(copies_[lane],
            [&](const Pending& copy) { copy.memory->finish_copy(copy.offset, copy.size, access(lane)); });
      break;
    case Effect::mma_wait:  // the loads may have been as late as this
      drain(mma_reads_[lane], [&](const Pending& read) {
        read.memory->use(Memory::Use::read, read.offset, read.size, access(lane), known);
      });
      break;
    case Effect::barrier_init: cluster_->phase_barrier(operand(0), static_cast<std::int32_t>(operand(1))); break;
    case Effect::barrier_arrive:
      if (const auto bytes = static_cast<std::int32_t>(operand(1)); bytes >= 0)
        cluster_->phase_barrier(operand(0)).arrive(known, bytes);
      break;
    case Effect::barrier_wait: merge(known, cluster_->phase_barrier(operand(0)).released()); break;
    default: break;
  }
}

// Returns false if the warp must wait, and then it makes the same call again.
bool Warp::call(const Step& step) {
  const ir::Instruction& instruction = program_->kernel->callee(*step.op);
  const Effect effect = instruction.effect;
  if (instruction.whole_warp) require_all(first_lanes(width_), instruction.name);
  if (effect == Effect::barrier_wait) {
    --frames_.back().next;
    if (!may_pass()) return false;
    ++frames_.back().next;
  }
  if (effect == Effect::barrier_arrive && frames_.back().mask == live_) tick();
  if (effect == Effect::proxy_fence) {
    tick();
    merge(cluster_->proxy_fenced, known);
  }
  if (effect != Effect::none) each_lane([&](int lane) { apply_effect(step, lane); });
  if (effect == Effect::async_mma && !step.operands.empty() &&
      !program_->kernel->type(step.op->operands[0]).is_pointer())
    lend_operand(step);
  if (effect == Effect::mma_wait)
    std::erase_if(lent_,
                  [&](const auto& lent) { return lent.second.group < mma_reads_[0].committed - instruction.pending; });
  if (effect == Effect::async_copy || effect == Effect::bulk_copy || effect == Effect::async_mma) {
    asynchronous_call_ = &step;
    asynchronous_effect_ = effect;
  }
  for (std::size_t i = 0; i < step.operands.size(); ++i) {
    const ir::Value argument = instruction.body.arguments[i];
    copy_registers(registers(step.operands[i]), program_->kernel->type(argument),
                   registers(program_->register_of(argument)));
  }
  if (outer_call_ == nullptr) outer_call_ = &step;
  frames_.push_back({&step, &program_->instructions[step.op->number], frames_.back().mask});
  return true;
}

}  // namespace bitlathe::sim
