#include <algorithm>
#include <bit>

#include "base/types/dtype.hpp"
#include "compiler/ir/builder.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

// How many of each integer's lowest bits are sure to be 0.
class LowZeros {
 public:
  explicit LowZeros(const ir::Kernel& kernel) : kernel_(&kernel), counts_(kernel.values.size()) {
    walk(kernel.body, [&](const Op& op) {
      if (op.result && is_integer(kernel.type(*op.result).dtype)) counts_[op.result->id] = std::min(of(op), most);
      if (op.code == OpCode::for_loop)
        counts_[op.regions[0].arguments[0].id] = std::min(of(op.operands[0]), std::countr_zero<ir::Bits>(op.number));
    });
  }

  [[nodiscard]] int of(Value value) const {
    const ir::ValueInfo& info = kernel_->info(value);
    return info.constant && is_integer(info.type.dtype) ? std::min(std::countr_zero(*info.constant), most)
                                                        : counts_[value.id];
  }

 private:
  static constexpr int most = 16;

  [[nodiscard]] int of(const Op& op) const {
    const auto in = [&](int position) { return of(op.operands[position]); };
    const auto distance = [&](int otherwise) {
      return static_cast<int>(kernel_->info(op.operands[1]).constant.value_or(otherwise));
    };
    switch (op.code) {
      case OpCode::add:
      case OpCode::subtract:
      case OpCode::minimum:
      case OpCode::maximum: return std::min(in(0), in(1));
      case OpCode::multiply: return in(0) + in(1);
      case OpCode::bit_and: return std::max(in(0), in(1));
      case OpCode::shift_left: return in(0) + distance(0);
      case OpCode::shift_right: return std::max(in(0) - distance(most), 0);
      case OpCode::select: return std::min(in(1), in(2));
      case OpCode::cast: return in(0);
      default: return 0;
    }
  }

  const ir::Kernel* kernel_;
  std::vector<int> counts_;
};

}  // namespace

void find_alignments(ir::Kernel& kernel, const Target& /*target*/) {
  const Uses uses(kernel);
  const LowZeros zeros(kernel);
  ir::Builder builder(kernel);
  std::set<int> counted_on;
  walk(kernel.body, [&](Op& op) {
    if (op.code != OpCode::copy || op.operands.size() == ir::copy_window) return;
    const Value tensor = op.operands[kernel.is_tile(op.operands[ir::copy_source]) ? ir::copy_target : ir::copy_source];
    const std::optional<int> parameter = uses.parameter_of(tensor);
    const int whole_bits =
        std::min(zeros.of(op.operands.end()[-3]), std::countr_zero<ir::Bits>(kernel.tiles[op.number].shape.back()));
    if (!parameter || !kernel.parameters[*parameter].aligned || whole_bits == 0) return;
    const Value stride = op.operands.back();  // slices may have put another axis last
    if (stride != kernel.parameters[*parameter].values.back() && kernel.info(stride).constant != 1) return;
    op.operands[ir::copy_chunk] =
        builder.integer(DType::int32, std::min(16 / kernel.type(tensor).size(), 1 << whole_bits));
    counted_on.insert(*parameter);
  });
  for (int i = 0; i < std::ssize(kernel.parameters); ++i) kernel.parameters[i].aligned = counted_on.contains(i);
}

}  // namespace bitlathe::passes
