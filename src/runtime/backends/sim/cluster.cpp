#include "runtime/backends/sim/cluster.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::sim {
using ir::OpCode;

Cluster::Cluster(const Program& program, const BoundLaunch& launch)
    : program_(&program),
      warps_per_block_(static_cast<int>(ceil_div(program.kernel->threads, program.kernel->warp_size))) {
  const ir::Kernel& kernel = *program.kernel;
  for (int warp = 0; warp < warps_per_block_ * kernel.cluster; ++warp) warps_.emplace_back(*this, warp);
  auto given = launch.values.begin();
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
    const ir::Parameter& parameter = kernel.parameters[i];
    for (const ir::Value value : parameter.values) {
      ir::Bits bits = *given++;
      if (kernel.type(value).is_pointer()) {
        const ArrayView none{nullptr, parameter.dtype, {0}, {1}};
        const ArrayView& array = launch.arguments[i].array() != nullptr ? launch.array(i) : none;
        bits = pointer_to(tensors_.size());
        tensors_.emplace_back(parameter.name, static_cast<std::byte*>(array.data), extent_of(array), parameter.written);
      }
      for (Warp& warp : warps_) std::fill_n(warp.registers(program.register_of(value)), kernel.warp_size, bits);
    }
  }
  const bool has_fence = passes::has(kernel.body, [](const ir::Op& op) { return op.code == OpCode::fence; });
  for (Memory& tensor : tensors_) tensor.keeps_all_reads = has_fence;
  for (int rank = 0; rank < kernel.cluster; ++rank) {
    for (const Tile& tile : program.shared_tiles) {
      std::byte* origin = shared_lines_.emplace_back(ceil_div(tile.size, sizeof(Line)))[0].bytes.data();
      shared_.emplace_back(tile.name, origin, Extent{0, tile.size}, true);
    }
  }
}

Cluster::BlockIndex Cluster::block_index(int cluster, int warp) const {
  BlockIndex index = first_blocks_[cluster];
  index[0] += warp / warps_per_block_;
  return index;
}

Memory& Cluster::memory(ir::Space space, std::size_t which, const Access& access, const PhaseBarrier* carrier) {
  std::vector<Memory>& memories = space == ir::Space::global ? tensors_ : shared_;
  if (which >= memories.size())
    throw Fault{"out of bounds: this address lies in no tensor, and in no block of the cluster"};
  if (space == ir::Space::global) return memories[which];
  const auto rank = static_cast<int>(which / program_->shared_tiles.size());
  if (rank != access.warp / warps_per_block_) {
    if (warps_[access.warp].known[static_cast<std::size_t>(rank) * warps_per_block_] == 0) {
      throw Fault{text("race: the block of rank {} may not have started yet; pass the cluster's barrier first", rank)};
    }
    Access visit = carrier != nullptr ? carrier->copier() : access;
    visit.where = access.where;
    visits_[rank][visit.warp] = visit;
  }
  return memories[which];
}

PhaseBarrier& Cluster::phase_barrier(ir::Bits pointer, std::int64_t arrivals) {
  const auto clock = static_cast<std::int16_t>(warps_.size() + phase_barriers_.size());
  if (arrivals > 0 &&
      !phase_barriers_.try_emplace(pointer, arrivals, Access{.cluster = number(), .warp = clock}).second) {
    throw Fault{"this barrier has been set up already"};
  }
  const auto found = phase_barriers_.find(pointer);
  if (found == phase_barriers_.end())
    throw Fault{"deadlock: this barrier has not been set up for a number of arrivals"};
  return found->second;
}

Error Cluster::report(const Fault& fault, const Access& access) const {
  const auto who = [&](const Access& by) {
    if (by.warp >= std::ssize(warps_)) return std::string("a bulk copy");
    const int first = by.warp % warps_per_block_ * program_->kernel->warp_size;
    const std::string thread = by.lane < 0 ? text("threads {} to {}", first, first + program_->kernel->warp_size - 1)
                                           : text("thread {}", first + by.lane);
    return text("{} of block {}", thread, bracketed(block_index(by.cluster, by.warp)));
  };
  std::string message = access.where->annotate(text("{} ({})", fault.message, who(access)));
  if (fault.other.where != nullptr)
    message += "\n" + fault.other.where->annotate(text("the other is here ({})", who(fault.other)));
  return {ErrorKind::simulation, message};
}

void Cluster::advance(int warp) {
  State& state = states_[warp];
  try {
    while ((state.waits_at = warps_[warp].run()) != nullptr && state.waits_at->code == OpCode::cluster_arrive) {
      if (state.arrivals > state.waits) throw Fault{"deadlock: this warp arrives twice without waiting in between"};
      if (state.arrivals == phases_.size()) phases_.emplace_back();
      merge(phases_[state.arrivals++], state.waits_at->number != 0 ? Clock(warps_.size(), 1) : warps_[warp].known);
    }
  } catch (const Fault& fault) {
    throw report(fault, warps_[warp].access(warps_[warp].faulting_lane()));
  }
  state.ended = state.waits_at == nullptr;
}

bool Cluster::release_barrier(int rank) {
  const int first = rank * warps_per_block_;
  const ir::Op* barrier = states_[first].waits_at;
  if (barrier == nullptr || barrier->code != OpCode::barrier) return false;
  const int count =
      barrier->number > 0 ? static_cast<int>(barrier->number) / program_->kernel->warp_size : warps_per_block_;
  if (std::ranges::count(std::span(states_).subspan(first, count), barrier, &State::waits_at) < count) return false;
  Clock all;
  for (const Warp& warp : std::span(warps_).subspan(first, count)) merge(all, warp.known);
  for (Warp& warp : std::span(warps_).subspan(first, count)) warp.known = all;
  // The last warps are those that copy. With them first, a missing wait shows as its race, and not as a later deadlock.
  for (int warp = first + count - 1; warp >= first; --warp) advance(warp);
  return true;
}

bool Cluster::release_wait(int warp) {
  State& state = states_[warp];
  if (!state.ended && state.waits_at->code == OpCode::call && warps_[warp].may_pass()) {
    advance(warp);
    return true;
  }
  if (state.ended || state.waits_at->code != OpCode::cluster_wait) return false;
  const auto is_awaited = [&](const State& other) { return !other.ended && other.arrivals <= state.waits; };
  if (std::ranges::any_of(states_, is_awaited)) return false;
  merge(warps_[warp].known, phases_[state.waits++]);
  advance(warp);
  return true;
}

void Cluster::check_ending() const {
  const auto stuck = std::ranges::find(states_, false, &State::ended);
  if (stuck != states_.end()) {
    const auto warp = static_cast<int>(stuck - states_.begin());
    const std::size_t first = stuck->waits_at->code == OpCode::barrier ? warp / warps_per_block_ * warps_per_block_ : 0;
    const auto other = std::ranges::find_if(std::span(states_).subspan(first),
                                            [&](const State& state) { return state.waits_at != stuck->waits_at; });
    const bool elsewhere = other != std::span(states_).end() && !other->ended;
    throw report(
        {text("deadlock: not every thread arrives at this barrier{}", elsewhere ? ", and some wait at another" : ""),
         elsewhere ? warps_[&*other - states_.data()].access(0) : Access{}},
        warps_[warp].access(0));
  }
  for (std::size_t rank = 0; rank < visits_.size(); ++rank) {
    for (const Access& visit : std::views::values(visits_[rank])) {
      const auto outlasts = [&](const Warp& host) {
        return visit.warp < std::ssize(host.known) && visit.time < host.known[visit.warp];
      };
      if (std::ranges::any_of(std::span(warps_).subspan(rank * warps_per_block_, warps_per_block_), outlasts)) continue;
      throw report(
          {text("race: the block of rank {} may have ended already; pass the cluster's barrier afterwards", rank)},
          visit);
    }
  }
}

void Cluster::run(const BlockIndex& first_block) {
  const int blocks = program_->kernel->cluster;
  const int warps = static_cast<int>(warps_.size());
  first_blocks_.push_back(first_block);
  states_.assign(warps, {});
  phases_.clear();
  proxy_fenced.clear();
  phase_barriers_.clear();
  visits_.assign(blocks, {});
  for (Memory& tile : shared_) tile.reset();
  for (Warp& warp : warps_) warp.restart();
  for (int warp = 0; warp < warps; ++warp) advance(warp);
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < blocks; ++rank) moved |= release_barrier(rank);
    for (int warp = warps - 1; warp >= 0; --warp) moved |= release_wait(warp);
  }
  check_ending();
}

}  // namespace bitlathe::sim
