#include "base/types/dtype.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/rewriter.hpp"

namespace bitlathe::passes {
namespace {

using ir::OpCode;
using ir::Value;

// A GPU thread has no vector arithmetic. The vectors of C++ and OpenCL have most, but not with every meaning of the
// IR's.
bool must_split(const ir::Kernel& kernel, const ir::Op& op, Family family) {
  if (!op.result || kernel.type(*op.result).lanes == 1 || (!is_binary(op.code) && op.code != OpCode::cast))
    return false;
  const DType from = kernel.type(op.operands[0]).dtype;
  const DType to = kernel.type(*op.result).dtype;
  if (family == Family::opencl && is_narrow_float(from) && to == DType::float32) return false;
  return (family != Family::cpu && family != Family::opencl) || to == DType::boolean ||
         op.code == OpCode::floor_divide || op.code == OpCode::modulo || is_narrow_float(from) || is_narrow_float(to) ||
         (is_float(from) && !is_float(to));
}

}  // namespace

void split_vectors(ir::Kernel& kernel, const Target& target) {
  if (target.simulated) return;
  Rewriter::rewrite(kernel, [&](Rewriter& rewriter, const ir::Op& op) -> std::optional<Value> {
    if (!op.result || !must_split(kernel, op, target.family)) return rewriter.keep(op);
    ir::Builder& builder = rewriter.builder();
    const ir::Type type = kernel.type(*op.result);
    std::vector<Value> lanes;
    for (int lane = 0; lane < type.lanes; ++lane) {
      const Value first = builder.extract(op.operands[0], lane);
      lanes.push_back(op.code == OpCode::cast ? builder.cast(first, type.dtype)
                                              : builder.binary(op.code, first, builder.extract(op.operands[1], lane)));
    }
    return builder.vector(lanes);
  });
}

}  // namespace bitlathe::passes
