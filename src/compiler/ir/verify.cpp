#include "compiler/ir/verify.hpp"

#include <algorithm>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/ir/arithmetic.hpp"

namespace bitlathe::ir {
namespace {

bool is_index(Type type) { return type == type.scalar() && is_integer(type.dtype); }

// The rules for operations with a result, given the operands' types.
bool gives(const Op& op, const std::vector<Type>& in, Type out) {
  const std::size_t count = in.size();
  if (is_binary(op.code)) {
    return count == 2 && in[0] == in[1] && !in[0].is_pointer() && binary_function(op.code, in[0].dtype) != nullptr &&
           out == (is_comparison(op.code) ? in[0].with(DType::boolean) : in[0]);
  }
  switch (op.code) {
    case OpCode::select: return count == 3 && in[0] == Type{DType::boolean} && in[1] == out && in[2] == out;
    case OpCode::cast:
      return count == 1 && !out.is_pointer() && in[0].with(out.dtype) == out &&
             cast_function(in[0].dtype, out.dtype) != nullptr;
    case OpCode::bitcast:
      return count == 1 && in[0].space == out.space && (out.is_pointer() || in[0].size() == out.size());
    case OpCode::vector: return std::ssize(in) == out.lanes && std::ranges::count(in, out.scalar()) == out.lanes;
    case OpCode::extract: return count == 1 && op.number >= 0 && op.number < in[0].lanes && in[0].scalar() == out;
    case OpCode::thread_index:
    case OpCode::block_index: return count == 0 && is_index(out);
    case OpCode::offset: return count == 2 && in[0] == out && out.is_pointer() && is_index(in[1]);
    case OpCode::peer: return count == 2 && in[0] == out && out.space == Space::shared && is_index(in[1]);
    case OpCode::allocate: return op.number >= 0 && out.space > Space::global;
    case OpCode::load: return count == 1 && in[0].is_pointer() && in[0].in(Space::value) == out;
    case OpCode::atomic:
      return count == (static_cast<OpCode>(op.number) == OpCode::equal ? 3 : 2) && in[0].is_pointer() &&
             in[0].in(Space::value) == out && in[1] == out && in.back() == out;
    case OpCode::element: return count >= 1 && in[0] == out && std::all_of(in.begin() + 1, in.end(), is_index);
    case OpCode::shuffle: return count == 2 && in[0] == out && in[1] == Type{DType::int32};
    default: return false;
  }
}

// The rules for the others.
bool takes(const Op& op, const std::vector<Type>& in) {
  const std::size_t count = in.size();
  switch (op.code) {
    case OpCode::store: return count == 2 && in[0].is_pointer() && in[0].in(Space::value) == in[1];
    case OpCode::for_loop:
      return count == 2 && in[0] == in[1] && is_index(in[0]) && op.number != 0 && op.regions.size() == 1 &&
             op.regions[0].arguments.size() == 1;
    case OpCode::while_loop: return op.regions.size() == 2 && op.regions[0].yields.size() == 1;
    case OpCode::if_else: return count == 1 && in[0] == Type{DType::boolean} && op.regions.size() == 2;
    case OpCode::assertion: return count >= 1 && in[0] == Type{DType::boolean};
    case OpCode::check_index: return count == 2 && is_index(in[0]) && is_index(in[1]);
    case OpCode::print: return std::ranges::count(op.text, hole) == std::ssize(in);
    case OpCode::parallel: return count == 0 && op.regions.size() == 1;
    case OpCode::copy: return count >= copy_window && (count - copy_window) % 3 == 0;
    case OpCode::gemm: return count == gemm_reading + 1 && in[gemm_accumulator].space == Space::fragment;
    case OpCode::decode: return (count == 2 || count == 3) && in[1].space == Space::fragment;
    case OpCode::reduce: return count == 3 && in[0] == in[1] && op.regions.size() == 1;
    case OpCode::per_thread:
      return count > 0 && in[0].space == Space::fragment && op.regions.size() == 1 &&
             op.regions[0].arguments.size() == count;
    default: return op.code >= OpCode::sync_warp && count == 0;
  }
}

class Verifier {
 public:
  explicit Verifier(const Kernel& kernel) : kernel_(&kernel), visible_(kernel.values.size()) {}

  void run() {
    for (const Instruction& instruction : kernel_->instructions) check(instruction.body, {});
    for (const Parameter& parameter : kernel_->parameters) show(parameter.values, true);
    for (const TensorMap& map : kernel_->tensor_maps) show({map.handle}, true);
    check(kernel_->setup, {});
    check(kernel_->body, {});
  }

 private:
  void show(const std::vector<Value>& values, bool visible) {
    for (const Value value : values) visible_[value.id] = visible;
  }

  [[nodiscard]] std::vector<Type> types(const std::vector<Value>& values) const {
    std::vector<Type> result;
    result.reserve(values.size());
    for (const Value value : values) result.push_back(kernel_->type(value));
    return result;
  }

  void check_visible(const std::vector<Value>& values, const Location& where) const {
    for (const Value value : values) {
      if (visible_[value.id] || kernel_->info(value).constant) continue;
      throw compile_error(where, text("the value '{}' is used outside the loop, branch or instruction that made it",
                                      kernel_->info(value).name));
    }
  }

  [[nodiscard]] bool well_typed(const Op& op) const {
    if (op.code == OpCode::call) {
      const Region& body = kernel_->callee(op).body;
      return types(op.operands) == types(body.arguments) &&
             types(body.yields) == (op.result ? types({*op.result}) : std::vector<Type>{});
    }
    return op.result ? gives(op, types(op.operands), kernel_->type(*op.result)) : takes(op, types(op.operands));
  }

  void check(const Region& region, const Location& where) {
    show(region.arguments, true);
    for (const Op& op : region.ops) {
      check_visible(op.operands, op.where);
      if (!well_typed(op)) {
        throw compile_error(op.where, text("'{}' cannot take ({})", name_of(op.code),
                                           join(types(op.operands), ", ", [](Type type) { return type.to_string(); })));
      }
      for (const Region& inner : op.regions) check(inner, op.where);
      if (op.result) visible_[op.result->id] = true;
    }
    check_visible(region.yields, where);
    show(region.arguments, false);
    for (const Op& op : region.ops) {
      if (op.result) visible_[op.result->id] = false;
    }
  }

  const Kernel* kernel_;
  std::vector<bool> visible_;
};

}  // namespace

void verify(const Kernel& kernel) { Verifier(kernel).run(); }

}  // namespace bitlathe::ir
