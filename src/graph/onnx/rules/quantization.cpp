// Quantized weights become views of their codes, so that they stay packed until a kernel needs them.
#include <algorithm>
#include <cmath>

#include "base/support/integers.hpp"
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

int bits_of(Type type) { return type.bits != 0 ? type.bits : 8 * size_of(type.dtype); }

Expr dequantized(const Expr& code, int bits, const Expr& zero, const Expr& scale, DType scale_type) {
  if (!is_integer(code->dtype) || scale->dtype != DType::float32)
    throw type_error("it is not supported for {} with scales of {}", name_of(code->dtype), name_of(scale_type));
  if (bits > 8) return (cast(code, DType::float32) - cast(zero, DType::float32)) * scale;
  return make({Kind::dequantize,
               DType::float32,
               {code, cast(zero, DType::float32), scale},
               {bits, static_cast<int>(scale_type)}});
}

// The scale or the zero point of an element: one for all, one along an axis, or one for each block along it.
Expr parameter(const Operator& op, std::size_t position, Exprs index) {
  if (!op.has(position)) return number(0, DType::float32);
  Tensor& table = op[position];
  if (table.count() == 1) return table(Exprs(table.rank(), whole(0)));
  const int axis = op.axis(1);
  const std::int64_t block = std::min(op.integer("block_size", 0), op[0].shape[axis].most());
  Sizes blocks = op[0].shape;
  blocks[axis] = block > 0 ? divided_up(blocks[axis], block) : 0;
  if (table.shape != (block > 0 ? blocks : Sizes{op[0].shape[axis]}))
    throw value_error("its input {} has the shape {}, which does not fit {}", position, bracketed(table.shape),
                      bracketed(op[0].shape));
  if (block <= 0) return table({index[axis]});
  index[axis] = quotient(index[axis], block);
  return table(index);
}

Results dequantize(Operator& op) {
  const std::int64_t wanted = op.integer("output_dtype", 0);
  return op.graph.compute(wanted != 0 ? type_numbered(wanted).dtype : op[1].dtype, op[0].shape,
                          [&](const Exprs& index) {
                            return dequantized(op[0](index), bits_of({op[0].dtype, op[0].bits}),
                                               parameter(op, 2, index), parameter(op, 1, index), op[1].dtype);
                          });
}

// Within a few operators, as between a QDQ pair.
bool follows_from_codes(const Tensor& tensor, int depth = 4) {
  if (!tensor.body || tensor.is_constant || depth == 0) return false;
  const auto is_computed = [](const Expr& value) { return !value->is_constant; };
  return std::ranges::any_of(find_all(tensor.body, Kind::dequantize), is_computed) ||
         std::ranges::any_of(tensor.sources(),
                             [&](const Tensor* source) { return follows_from_codes(*source, depth - 1); });
}

// To requantize, it multiplies by a constant scale's inverse, as integer kernels do. A tie may then go the other way.
Results quantize(Operator& op) {
  const bool multiplies = op[1].is_constant && op[1].dtype == DType::float32 && follows_from_codes(op[0]);
  const std::int64_t wanted = op.integer("output_dtype", 0);
  const Type type = op.has(2)     ? Type{op[2].dtype, op[2].bits}
                    : wanted != 0 ? type_numbered(wanted)
                                  : Type{DType::uint8};
  if (!is_integer(type.dtype) || bits_of(type) > 16) throw type_error("it is not supported to {}", name_of(type.dtype));
  const int least = is_signed_integer(type.dtype) ? -(1 << (bits_of(type) - 1)) : 0;
  Tensor& codes = op.graph.compute(type.dtype, op[0].shape, [&](const Exprs& index) {
    const auto [x, scale] = std::pair(real(op[0](index)), parameter(op, 1, index));
    const double factor = multiplies ? known_number(inverse(scale)).value_or(0) : 0;
    const Expr ratio = std::isnormal(static_cast<float>(factor)) ? x * factor : cast(x / scale, op[1].dtype);
    const auto [steps, zero] = std::pair(call(Function::round, real(ratio)), real(parameter(op, 2, index)));
    Expr level = known_number(zero) == 0 ? steps : steps + zero;
    if (type.bits == 0) return level;  // the cast saturates
    return call(Function::minimum, call(Function::maximum, level, number(least, DType::float32)),
                number(least + (1 << bits_of(type)) - 1, DType::float32));
  });
  return op.graph.narrowed(codes, type.bits);
}

Results matmul_n_bits(Operator& op) {
  Graph& graph = op.graph;
  const std::int64_t rows = op.integer("N");
  const std::int64_t columns = op.integer("K");
  const std::int64_t block = op.integer("block_size");
  if (op[0].rank() < 1 || op[0].shape.back() != columns || block < 16 || block > 1 << 30 || !is_power_of_two(block))
    throw value_error("K = {} in blocks of {} does not fit {}", columns, block, bracketed(op[0].shape));
  if (op[1].dtype != DType::uint8) throw type_error("its codes are {}, but must be uint8", name_of(op[1].dtype));
  const Type type{DType::uint8, static_cast<int>(op.integer("bits", 4))};
  const std::int64_t groups = ceil_div(columns, block);
  const bool zeros_are_packed = op.has(3) && op[3].dtype == DType::uint8;
  Tensor& codes = graph.reshape(op[1], {rows, groups * block * type.bits / 8});
  Tensor& scales = graph.reshape(op[2], {rows, groups});
  Tensor* zeros =
      op.has(3) ? &graph.reshape(op[3], {rows, zeros_are_packed ? ceil_div(groups * type.bits, 8) : groups}) : nullptr;
  if (op.has(4) && (op[4].rank() != 1 || op[4].count() < columns))
    throw value_error("its g_idx has the shape {}", bracketed(op[4].shape));
  if (op.has(4))  // what lies past K is padding
    graph.check_indices(graph.compute(op[4].dtype, {columns}, std::ref(op[4])), {groups}, op.node.outputs[0]);
  Tensor& weight = graph.compute(op[0].dtype, {rows, columns}, [&](const Exprs& at) {
    const Expr group = op.has(4) ? checked(op[4]({at[1]}), groups) : quotient(at[1], block);
    const Expr zero = zeros == nullptr   ? whole(1 << (type.bits - 1))
                      : zeros_are_packed ? packed_code(*zeros, {at[0]}, group, type)
                                         : (*zeros)({at[0], group});
    return dequantized(packed_code(codes, {at[0]}, at[1], type), type.bits, zero, scales({at[0], group}), scales.dtype);
  });
  Tensor& sums = einsum(graph, "...k,nk->...n", {&op[0], &weight});
  if (!op.has(5)) return sums;
  return graph.map(sums.dtype, {&sums, &graph.reshape(op[5], {rows})}, [](const Exprs& x) { return x[0] + x[1]; });
}

// Codes in bytes are packed along their last axis, and their zero point is by default the middle one.
Results gather_blocks(Operator& op) {
  Graph& graph = op.graph;
  const bool is_packed = op[0].dtype == DType::uint8 && op[0].bits == 0;
  const Type type{op[0].dtype, is_packed ? static_cast<int>(op.integer("bits", 4)) : op[0].bits};
  const int axis = axis_among(op[0].rank(), op.integer("quantize_axis", 1));
  const auto unpacked = [&](Tensor& bytes, const Size& count) -> Tensor& {
    const int last = bytes.rank() - 1;
    if (is_packed && (last < 0 || count * type.bits > 8 * bytes.shape.back()))
      throw value_error("its zero points are too few");
    return !is_packed ? bytes : graph.compute(type.dtype, with_item(bytes.shape, last, count), [&](const Exprs& at) {
      return packed_code(bytes, spliced(at, last, last + 1), at.back(), type);
    });
  };
  op.need_rank(2, op[0].rank());
  Tensor& codes = graph.narrowed(unpacked(op[0], op[0].shape.back() * 8 / bits_of(type)), type.bits);
  Tensor& zeros = op.has(3) ? unpacked(op[3], op[2].shape.back())
                            : graph.compute(type.dtype, op[2].shape,
                                            [&](const Exprs&) { return whole(is_packed ? 1 << (type.bits - 1) : 0); });
  Tensor& values = op.apply("DequantizeLinear", {&codes, &op[2], &zeros},
                            {{"axis", axis}, {"block_size", op.integer("block_size", 128)}});
  return op.apply("Gather", {&values, &op[1]}, {{"axis", op.integer("gather_axis", 0)}});
}

}  // namespace

std::vector<Rule> quantization_rules() {
  return {
      {"DequantizeLinear", "axis block_size output_dtype", dequantize},
      {"QuantizeLinear", "axis block_size output_dtype precision=0 saturate", quantize},
      {"com.microsoft.MatMulNBits", "K N bits=2|4|8 block_size accuracy_level", matmul_n_bits},
      {"com.microsoft.GatherBlockQuantized", "bits=2|4|8 block_size gather_axis quantize_axis", gather_blocks},
  };
}

}  // namespace bitlathe::graph::onnx
