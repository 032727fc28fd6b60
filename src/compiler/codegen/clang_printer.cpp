#include "compiler/codegen/clang_printer.hpp"

#include <algorithm>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::codegen {

using ir::OpCode;
using ir::Type;

std::string ClangPrinter::vector_type(Type type) {
  const std::string name = text("{}x{}", short_name_of(type.dtype), type.lanes);
  const std::string lane = type_name({type.dtype == DType::boolean ? DType::uint8 : type.dtype});
  return define(name, text("typedef {} {} __attribute__((ext_vector_type({})));", lane, name, type.lanes));
}

// Memory is reused as other types, and a vector in it is aligned to at most 16 bytes.
std::string ClangPrinter::pointer_type(Type type) {
  const std::string name = text("any_{}{}", short_name_of(type.dtype), type.lanes > 1 ? text("x{}", type.lanes) : "");
  return define(name, text("typedef {} __attribute__((may_alias, aligned({}))) {};",
                           type_name(type.in(ir::Space::value)), std::min(type.size(), 16), name)) +
         "*";
}

std::string ClangPrinter::bit_cast(Type to, const std::string& value) {
  return text("__builtin_bit_cast({}, {})", type_name(to), value);
}

std::string ClangPrinter::as_halves(Type type, const std::string& value) {
  std::string name = "_Float16";
  if (type.lanes > 1) {
    name = text("halves{}", type.lanes);
    define(name, text("typedef _Float16 {} __attribute__((ext_vector_type({})));", name, type.lanes));
  }
  return text("__builtin_bit_cast({}, {})", name, value);
}

std::string ClangPrinter::narrow_cast(const ir::Op& op, DType to) {
  const DType from = kernel().type(op.operands[0]).dtype;
  const std::string name = text("{}_to_{}", short_name_of(from), short_name_of(to));
  const std::string bits = bit_cast({DType::uint32}, "x");
  const std::string result = from == DType::float16    ? as_halves({from}, "x")
                             : from == DType::bfloat16 ? bit_cast({to}, "(unsigned)x << 16")
                             : to == DType::float16
                                 ? "x != x ? 0x7fff : " + bit_cast({to}, "(_Float16)x")
                                 : text("x != x ? 0x7fff : ({0} + 0x7fff + ({0} >> 16 & 1)) >> 16", bits);
  helper(name, "", text("{} {}({} x) {{ return {}; }}", type_name({to}), name, type_name({from}), result));
  return text("{}({})", name, whole(op.operands[0]));
}

std::string ClangPrinter::intrinsic(const ir::Op& op) {
  const Type type = op.result ? kernel().type(*op.result) : Type{};
  switch (op.code) {
    case OpCode::cast: return narrow_cast(op, type.dtype);
    case OpCode::vector:
      return text("({}{{{}}})", type_name(type),
                  join(op.operands, ", ", [&](ir::Value value) { return whole(value); }));
    case OpCode::extract: return text("({}){}[{}]", type_name(type), operand(op.operands[0]), op.number);
    default: throw compile_error(op.where, text("this target has no '{}'", name_of(op.code)));
  }
}

// In an expression a float16 is a number, and a bfloat16 its bits.
std::string ClangPrinter::assembly(const ir::Instruction& instruction) {
  const auto is_half = [&](ir::Value value) {
    return kernel().type(value).dtype == DType::float16 && !kernel().type(value).is_pointer();
  };
  std::string expression = form_expression(instruction, [&](ir::Value value) {
    return is_half(value) ? as_halves(kernel().type(value), whole(value)) : whole(value);
  });
  if (instruction.body.yields.empty()) return expression;
  const ir::Value result = instruction.body.yields[0];
  return "result = " + (is_half(result) ? bit_cast(kernel().type(result), expression) : expression);
}

std::string ClangPrinter::declared_parameters() {
  std::string lines;
  for (const ir::Parameter& parameter : kernel().parameters) {
    if (!parameter.values.empty())
      lines += text("\n    {},", join(parameter.values, ", ", [&](ir::Value value) { return declare(value); }));
  }
  return lines + "\n    int* failure";
}

}  // namespace bitlathe::codegen
