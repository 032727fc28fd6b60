#include <algorithm>
#include <map>

#include "base/types/dtype.hpp"
#include "compiler/passes/insertions.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

constexpr int most_expanded = 256;  // operations of one index; shared operands would make that work exponential

// A factor for each value. Shared memory is small, so all arithmetic on its addresses may wrap at 32 bits.
using Terms = std::map<Value, std::uint32_t>;

// base + variant + invariant + constant, in bytes.
struct Address {
  Value base;
  Terms variant;
  Terms invariant;
  std::uint32_t constant = 0;
  int expanded = 0;
};

bool is_main_loop(const ir::Kernel& kernel, const Op& op) {
  const auto is_rolled = [](const Op& one) {
    return one.code == OpCode::for_loop && one.unrolling != ir::Unrolling::full;
  };
  const auto waits = [&](const Op& one) {
    return one.code == OpCode::call && kernel.callee(one).effect == ir::Effect::barrier_wait;
  };
  return is_rolled(op) && has(op.regions[0], waits) && !has(op.regions[0], is_rolled);
}

// An instruction that gives its operand. The target's compiler cannot see through it.
std::int64_t add_opaque_copy(ir::Builder& builder) {
  const Value value = builder.fresh({DType::uint32}, "address");
  builder.kernel().instructions.push_back(
      {.name = "hoisted", .body = {{value}, {}, {value}}, .forms = {{.needs = {"sm_80"}, .updates = value}}});
  return std::ssize(builder.kernel().instructions) - 1;
}

class Hoister {
 public:
  Hoister(const Op& loop, const Uses& uses, Insertions& insertions, std::int64_t opaque_copy)
      : loop_(&loop),
        uses_(&uses),
        insertions_(&insertions),
        builder_(&insertions.builder),
        opaque_copy_(opaque_copy) {}

  void hoist(const Op& user, Value& pointer) {
    Address address;
    add_pointer(address, pointer);
    if (address.invariant.empty()) return;
    const auto [hoisted, is_new] = hoisted_.try_emplace(address.invariant);
    if (is_new) {
      insertions_->before(*loop_, [&] {
        Terms copies;
        for (const auto [value, factor] : address.invariant) copies[before_loop(value)] += factor;
        hoisted->second = builder_->emit({OpCode::call, {sum_of(copies)}, {}, opaque_copy_}, {DType::uint32});
      });
    }
    insertions_->before(user, [&] {
      const Value bytes = builder_->bitcast(address.base, {DType::uint8, 1, ir::Space::shared});
      const Value moving = builder_->binary(OpCode::add, sum_of(address.variant), hoisted->second);
      const Value start = builder_->offset(bytes, builder_->cast(moving, DType::int32));
      const Value rest = builder_->constant(DType::int32, address.constant);
      pointer = builder_->bitcast(builder_->offset(start, rest), builder_->type(pointer));
    });
  }

 private:
  [[nodiscard]] const Op* definition_in_loop(Value value) const {
    const Op* op = uses_->definition(value);
    return op != nullptr && (op == loop_ || uses_->child_of(loop_, *op) != nullptr) ? op : nullptr;
  }

  bool is_invariant(Value value) {
    const Op* op = definition_in_loop(value);
    if (op == nullptr) return true;
    if (!invariants_.contains(value)) {
      const auto is_known = [&](Value operand) { return is_invariant(operand); };
      invariants_[value] = builder_->kernel().is_pure(*op) && std::ranges::all_of(op->operands, is_known);
    }
    return invariants_[value];
  }

  Value before_loop(Value invariant) {
    const Op* op = definition_in_loop(invariant);
    if (op == nullptr) return invariant;
    if (!copies_.contains(invariant)) {
      Op copy = *op;
      for (Value& operand : copy.operands) operand = before_loop(operand);
      copies_[invariant] = builder_->emit(std::move(copy), builder_->type(invariant));
    }
    return copies_[invariant];
  }

  void add_pointer(Address& address, Value pointer) {
    const Op* op = uses_->definition(pointer);
    address.base = pointer;
    if (op == nullptr || (op->code != OpCode::offset && op->code != OpCode::bitcast)) return;
    if (op->code == OpCode::offset) add_index(address, op->operands[1], builder_->type(pointer).size());
    add_pointer(address, op->operands[0]);
  }

  void add_index(Address& address, Value index, std::uint32_t factor) {
    const auto is_wide = [&](Value value) {
      return is_integer(builder_->type(value).dtype) && builder_->type(value).size() >= 4;
    };
    if (const auto known = builder_->known_integer(index)) {
      address.constant += factor * static_cast<std::uint32_t>(*known);
      return;
    }
    if (const Op* op = definition_in_loop(index);
        op != nullptr && is_wide(index) && ++address.expanded < most_expanded) {
      if (op->code == OpCode::cast && is_wide(op->operands[0])) return add_index(address, op->operands[0], factor);
      if (op->code == OpCode::add || op->code == OpCode::subtract) {
        add_index(address, op->operands[0], factor);
        return add_index(address, op->operands[1], op->code == OpCode::add ? factor : -factor);
      }
      for (const int side : {0, 1}) {
        const auto known = op->code == OpCode::multiply ? builder_->known_integer(op->operands[side]) : std::nullopt;
        if (known) return add_index(address, op->operands[1 - side], factor * static_cast<std::uint32_t>(*known));
      }
    }
    (is_invariant(index) ? address.invariant : address.variant)[index] += factor;
  }

  Value sum_of(const Terms& terms) {
    Value sum = builder_->constant(DType::uint32, 0);
    for (const auto [value, factor] : terms) {
      const Value term = builder_->binary(OpCode::multiply, builder_->cast(value, DType::uint32),
                                          builder_->constant(DType::uint32, factor));
      sum = builder_->binary(OpCode::add, sum, term);
    }
    return sum;
  }

  const Op* loop_;
  const Uses* uses_;
  Insertions* insertions_;
  ir::Builder* builder_;
  std::int64_t opaque_copy_;
  std::map<Value, bool> invariants_;
  std::map<Value, Value> copies_;
  std::map<Terms, Value> hoisted_;
};

}  // namespace

void hoist_addresses(ir::Kernel& kernel, const Target& target) {
  const auto is_chosen = [&](const Op& op) { return is_main_loop(kernel, op); };
  if (target.family != Family::cuda || !has(kernel.body, is_chosen)) return;
  const Uses uses(kernel);
  Insertions insertions(kernel);
  const std::int64_t opaque_copy = add_opaque_copy(insertions.builder);
  walk(kernel.body, [&](Op& loop) {
    if (!is_chosen(loop)) return;
    Hoister hoister(loop, uses, insertions, opaque_copy);
    walk(loop.regions[0], [&](Op& op) {
      if (op.code != OpCode::load && op.code != OpCode::call) return;
      for (Value& operand : op.operands) {
        if (kernel.type(operand).space == ir::Space::shared) hoister.hoist(op, operand);
      }
    });
  });
  insertions.apply();
}

}  // namespace bitlathe::passes
