#include "runtime/backends/sim/warp.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>

#include "base/support/cancellation.hpp"
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/ir/print.hpp"
#include "runtime/backends/sim/cluster.hpp"

namespace bitlathe::sim {
namespace {

using ir::Bits;
using ir::OpCode;

constexpr std::int64_t max_turns = 1 << 22;  // of one while loop

}  // namespace

void Warp::to_bytes(const Bits* thread, ir::Type type, std::byte* bytes) const {
  const std::ptrdiff_t size = size_of(type.dtype);
  for (std::ptrdiff_t lane = 0; lane < type.lanes; ++lane)
    std::memcpy(bytes + lane * size, thread + lane * width_, size);
}

void Warp::from_bytes(const std::byte* bytes, ir::Type type, Bits* thread) const {
  const std::ptrdiff_t size = size_of(type.dtype);
  for (std::ptrdiff_t lane = 0; lane < type.lanes; ++lane) {
    Bits& bits = thread[lane * width_] = 0;
    std::memcpy(&bits, bytes + lane * size, size);
    if (type.dtype == DType::boolean) bits = bits != 0 ? 1 : 0;
  }
}

Warp::Warp(Cluster& cluster, int index)
    : cluster_(&cluster),
      program_(&cluster.program()),
      index_(index),
      width_(program_->kernel->warp_size),
      first_thread_(index % cluster.warps_per_block() * width_),
      live_(first_lanes(std::min(program_->kernel->threads - first_thread_, width_))),
      registers_(static_cast<std::size_t>(program_->register_count) * width_),
      accumulators_(*program_) {
  for (const ir::Value constant : program_->constants) {
    std::fill_n(registers(program_->register_of(constant)), width_,
                program_->kernel->info(constant).constant.value_or(0));
  }
  for (const Tile& tile : program_->local_tiles) local_tiles_.emplace_back(tile.size * width_);
}

void Warp::restart() {
  frames_ = {{nullptr, &program_->body, live_}};
  known.assign(static_cast<std::size_t>(cluster_->warps_per_block()) * program_->kernel->cluster, 0);
  copies_.assign(width_, {});
  mma_reads_.assign(width_, {});
  lent_.clear();
  accumulators_.restart();
  known.earlier.clear();
  fenced_ = observed_ = {};
  tick();
}

Access Warp::access(int lane) const {
  return {where_, cluster_->number(), known[index_], static_cast<std::int16_t>(index_),
          static_cast<std::int16_t>(lane)};
}

Warp::Mask Warp::where_true(int condition) {
  Mask mask = 0;
  for (int lane = 0; lane < width_; ++lane) mask |= static_cast<Mask>(registers(condition)[lane] & 1) << lane;
  return mask;
}

void Warp::require_all(Mask wanted, std::string_view what) const {
  const Mask here = frames_.back().mask;
  if (here == wanted) return;
  throw Fault{text("deadlock: {} needs all {} lanes of the warp, but only {} reach it", what, std::popcount(wanted),
                   std::popcount(here))};
}

void Warp::enter(const Step& owner, int region, Mask mask) {
  if (mask != 0) frames_.push_back({&owner, &owner.regions[region], mask, region});
}

// Begins a turn of a counted loop for those of the lanes that have one left.
void Warp::count_on(const Step& loop, Mask mask) {
  const ir::Value counter = loop.op->regions[0].arguments[0];
  const DType dtype = program_->kernel->type(counter).dtype;
  for (int lane = 0; lane < width_; ++lane) {
    const std::int64_t now = ir::integer_of(dtype, registers(program_->register_of(counter))[lane]);
    const std::int64_t end = ir::integer_of(dtype, registers(loop.operands[1])[lane]);
    if (loop.op->number > 0 ? now >= end : now <= end) mask &= ~(Mask{1} << lane);
  }
  enter(loop, 0, mask);
}

void Warp::leave() {
  const Frame frame = frames_.back();
  frames_.pop_back();
  if (frame.owner == nullptr) return;
  const Step& owner = *frame.owner;
  const ir::Op& op = *owner.op;
  if (op.code == OpCode::for_loop) {
    const ir::Value counter = op.regions[0].arguments[0];
    const DType dtype = program_->kernel->type(counter).dtype;
    Mask going = frame.mask;
    for (int lane = 0; lane < width_; ++lane) {
      Bits& now = registers(program_->register_of(counter))[lane];
      const auto next = static_cast<std::int64_t>(static_cast<Bits>(ir::integer_of(dtype, now)) + op.number);
      if (!ir::fits(dtype, next)) going &= ~(Mask{1} << lane);
      now = ir::bits_of_integer(dtype, next);
    }
    count_on(owner, going);
  } else if (op.code == OpCode::while_loop) {
    where_ = &op.where;
    if (frame.turns > max_turns) throw Fault{text("deadlock: this loop has not ended after {} iterations", max_turns)};
    const Mask going =
        frame.region == 0 ? frame.mask & where_true(program_->register_of(op.regions[0].yields[0])) : frame.mask;
    enter(owner, 1 - frame.region, going);
    if (going != 0) frames_.back().turns = frame.turns + frame.region;
  } else if (op.code == OpCode::call) {
    for (const ir::Value value : program_->kernel->callee(op).body.yields) {
      copy_registers(registers(program_->register_of(value)), owner.type, registers(owner.result));
    }
    if (asynchronous_call_ == &owner) asynchronous_effect_ = ir::Effect::none;
    if (outer_call_ == &owner) outer_call_ = nullptr;
  }
}

void Warp::bitcast(const Step& step) {
  const ir::Type from = program_->kernel->type(step.op->operands[0]);
  if (from.is_pointer() || from.lanes == step.type.lanes) {
    copy_registers(registers(step.operands[0]), from, registers(step.result));
    return;
  }
  std::vector<std::byte> bytes(from.size());
  for (int lane = 0; lane < width_; ++lane) {
    to_bytes(registers(step.operands[0]) + lane, from, bytes.data());
    from_bytes(bytes.data(), step.type, registers(step.result) + lane);
  }
}

// Pure operations run on every lane: what a masked one computes is never looked at.
void Warp::compute(const Step& step) {
  Bits* result = registers(step.result);
  const auto in = [&](int operand) { return registers(step.operands[operand]); };
  const auto each = [&](const auto& value) {
    for (int i = 0; i < register_count(step.type) * width_; ++i) result[i] = value(i, i & (width_ - 1));
  };
  const ir::Op& op = *step.op;
  switch (op.code) {
    case OpCode::select: each([&](int i, int lane) { return in(in(0)[lane] != 0 ? 1 : 2)[i]; }); break;
    case OpCode::vector:
      for (int lane = 0; lane < step.type.lanes; ++lane) std::copy_n(in(lane), width_, registers(step.result + lane));
      break;
    case OpCode::extract: std::copy_n(in(0) + op.number * width_, width_, result); break;
    case OpCode::bitcast: bitcast(step); break;
    case OpCode::thread_index: each([&](int, int lane) { return first_thread_ + lane; }); break;
    case OpCode::block_index: std::fill_n(result, width_, cluster_->block_index(index_)[op.number]); break;
    case OpCode::offset: {
      const DType index = program_->kernel->type(op.operands[1]).dtype;
      const Bits size = step.type.size();
      each([&](int, int lane) { return in(0)[lane] + ir::integer_of(index, in(1)[lane]) * size; });
      break;
    }
    case OpCode::peer:
      each([&](int, int lane) {
        const std::size_t tile = memory_of(in(0)[lane]);
        const std::size_t rank = std::min<Bits>(in(1)[lane], program_->kernel->cluster);
        return in(0)[lane] - pointer_to(tile) +
               pointer_to(rank * program_->shared_tiles.size() + tile % program_->shared_tiles.size());
      });
      break;
    case OpCode::shuffle: each([&](int i, int lane) { return in(0)[i - lane + in(1)[lane] % width_]; }); break;
    default: step.function(in(0), registers(step.operands.back()), result, step.type.lanes * width_);
  }
}

// A copy's bytes land at once, since any access to them before its wait is reported.
void Warp::transfer(const Step& step) {
  const bool stores = step.op->code == OpCode::store;
  const ir::Space space = program_->kernel->type(step.op->operands[0]).space;
  const int size = step.type.size();
  const bool copying = asynchronous_effect_ == ir::Effect::async_copy || asynchronous_effect_ == ir::Effect::bulk_copy;
  const Memory::Use write = copying ? Memory::Use::start_copy : Memory::Use::write;
  each_lane([&](int lane) {
    const Bits pointer = registers(step.operands[0])[lane];
    const std::size_t number = memory_of(pointer);
    const auto offset = static_cast<std::int64_t>(pointer - pointer_to(number));
    std::byte* bytes = nullptr;
    if (space == ir::Space::local) {
      if (number >= local_tiles_.size() || offset < 0 || offset + size > program_->local_tiles[number].size) {
        throw Fault{text("out of bounds: byte {} of a local tile", offset)};
      }
      if (offset % std::min(size, 16) != 0)
        throw Fault{text("misaligned: {} bytes at byte {} of a local tile", size, offset)};
      bytes = &local_tiles_[number][lane * program_->local_tiles[number].size + offset];
    } else {
      Memory& memory = cluster_->memory(space, number, access(lane), stores ? carrier(lane) : nullptr);
      bytes = memory.use(stores ? write : Memory::Use::read, offset, size, access(lane), known);
      note_pending(lane, stores, {&memory, offset, size});
    }
    if (stores) {
      to_bytes(registers(step.operands[1]) + lane, step.type, bytes);
    } else {
      from_bytes(bytes, step.type, registers(step.result) + lane);
    }
  });
  if (std::optional<BankReport>& banks = cluster_->banks; banks && space == ir::Space::shared)
    count_bank_turns(step, *banks);
}

// TMA and `wgmma` do not go about it as their portable bodies do.
void Warp::count_bank_turns(const Step& step, BankReport& report) {
  if (asynchronous_effect_ == ir::Effect::bulk_copy || asynchronous_effect_ == ir::Effect::async_mma) return;
  std::vector<std::int64_t> addresses(width_, -1);
  each_lane([&](int lane) {
    const Bits pointer = registers(step.operands[0])[lane];
    addresses[lane] = static_cast<std::int64_t>(pointer - pointer_to(memory_of(pointer)));
  });
  report.add(*where_, addresses, step.type.size());
}

void Warp::atomic(const Step& step) {
  const auto code = static_cast<OpCode>(step.op->number);
  const ir::LaneFunction combine = ir::binary_function(code, step.type.dtype);
  const ir::Space space = program_->kernel->type(step.op->operands[0]).space;
  each_lane([&](int lane) {
    const auto operand = [&](int position) { return registers(step.operands[position])[lane]; };
    const auto offset = static_cast<std::int64_t>(operand(0) - pointer_to(memory_of(operand(0))));
    Access made = access(lane);
    made.atomic = true;
    std::byte* bytes = cluster_->memory(space, memory_of(operand(0)), made)
                           .use(Memory::Use::read, offset, step.type.size(), made, known);
    from_bytes(bytes, step.type, registers(step.result) + lane);
    const Bits old = registers(step.result)[lane];
    const Bits combined = code != OpCode::equal ? ir::compute(combine, old, operand(1))
                          : old == operand(2)   ? operand(1)
                                                : old;
    to_bytes(&combined, step.type, bytes);
    if (const auto found = cluster_->released.find(bytes); found != cluster_->released.end())
      merge(observed_, found->second);
    const bool has_stored = code != OpCode::equal || old == operand(2);
    if (has_stored && !fenced_.earlier.empty()) merge(cluster_->released[bytes], fenced_);
  });
}

// An acquire and a release in one. The lanes of a warp count as one thread.
void Warp::fence() {
  tick();
  merge(known, observed_);
  if (const auto own = known.earlier.extract(cluster_->number())) merge(known, own.mapped());
  fenced_.earlier = known.earlier;
  fenced_.earlier[cluster_->number()] = static_cast<const Times&>(known);
}

// A print, or an assertion.
void Warp::report(const Step& step) {
  const bool asserts = step.op->code == OpCode::assertion;
  each_lane([&](int lane) {
    const auto operand = [&](std::size_t position) { return registers(step.operands[position])[lane]; };
    if (asserts && operand(0) != 0) return;
    const std::string message = ir::message_of(*program_->kernel, *step.op, operand);
    if (asserts) throw Fault{"this assertion fails" + message};
    dprintf(STDOUT_FILENO, "%s", message.c_str());
  });
}

void Warp::check_index(const Step& step) {
  const ir::Op& op = *step.op;
  const DType index_dtype = program_->kernel->type(op.operands[0]).dtype;
  const DType extent_dtype = program_->kernel->type(op.operands[1]).dtype;
  each_lane([&](int lane) {
    const std::int64_t index = ir::integer_of(index_dtype, registers(step.operands[0])[lane]);
    const std::int64_t extent = ir::integer_of(extent_dtype, registers(step.operands[1])[lane]);
    if (index < 0 || index >= extent)
      throw Fault{
          text("out of bounds: index {} on axis {} of {}, whose extent is {}", index, op.number, op.text, extent)};
  });
}

// Returns whether the warp can go on by itself.
bool Warp::execute(const Step& step) {
  const Mask mask = frames_.back().mask;
  switch (step.op->code) {
    case OpCode::allocate: {
      const bool local = step.type.space == ir::Space::local;
      if (local) std::ranges::fill(local_tiles_[step.tile], std::byte{poison});
      const std::size_t first = local ? 0 : index_ / cluster_->warps_per_block() * program_->shared_tiles.size();
      std::fill_n(registers(step.result), width_, pointer_to(first + step.tile));
      break;
    }
    case OpCode::load:
    case OpCode::store: transfer(step); break;
    case OpCode::for_loop:
      std::copy_n(registers(step.operands[0]), width_,
                  registers(program_->register_of(step.op->regions[0].arguments[0])));
      count_on(step, mask);
      break;
    case OpCode::while_loop: enter(step, 0, mask); break;
    case OpCode::if_else:
      enter(step, 1, mask & ~where_true(step.operands[0]));
      enter(step, 0, mask & where_true(step.operands[0]));
      break;
    case OpCode::call: return call(step);
    case OpCode::check_index: check_index(step); break;
    case OpCode::atomic: atomic(step); break;
    case OpCode::fence: fence(); break;
    case OpCode::assertion:
    case OpCode::print: report(step); break;
    case OpCode::shuffle:
      require_all(first_lanes(width_), "a shuffle");
      compute(step);
      break;
    case OpCode::sync_warp:
    case OpCode::barrier:
    case OpCode::cluster_arrive:
    case OpCode::cluster_wait:
      require_all(live_, name_of(step.op->code));
      if (step.op->code != OpCode::cluster_wait) tick();
      return step.op->code == OpCode::sync_warp;
    default: compute(step);
  }
  return true;
}

const ir::Op* Warp::run() {
  while (!frames_.empty()) {
    Frame& frame = frames_.back();
    if (frame.next == frame.steps->size()) {
      check_cancelled();
      leave();
      continue;
    }
    const Step& step = (*frame.steps)[frame.next++];
    where_ = &(outer_call_ != nullptr ? outer_call_ : &step)->op->where;
    lane_ = std::countr_zero(frame.mask);
    if (outer_call_ == nullptr)
      accumulators_.follow(step, step.operands.empty() ? 0 : registers(step.operands[0])[lane_]);
    if (!execute(step)) return step.op;
  }
  return nullptr;
}

}  // namespace bitlathe::sim
