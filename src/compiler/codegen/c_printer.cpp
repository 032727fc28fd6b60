#include "compiler/codegen/c_printer.hpp"

#include <array>
#include <cmath>
#include <utility>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/codegen/codegen.hpp"
#include "compiler/ir/arithmetic.hpp"
#include "compiler/passes/passes.hpp"

namespace bitlathe::codegen {
namespace {

using ir::OpCode;

constexpr std::size_t longest_inline = 80;

// Floats that C lacks are held as their bits.
constexpr std::array<std::string_view, dtype_count> scalar_names{
    "bool", "signed char",    "unsigned char",  "short", "unsigned short", "int",           "unsigned",     "",
    "",     "unsigned short", "unsigned short", "float", "double",         "unsigned char", "unsigned char"};

constexpr std::array<std::string_view, 17> operator_signs{"+", "-", "*",  "/",  "",   "",   "",  "",  "&",
                                                          "|", "^", "<<", ">>", "==", "!=", "<", "<="};

}  // namespace

CPrinter::CPrinter(const ir::Kernel& kernel, const Dialect& dialect)
    : kernel_(&kernel),
      dialect_(dialect),
      uses_(kernel.values.size()),
      spellings_(kernel.values.size()),
      inlined_(kernel.values.size()) {
  walk(kernel.body, [&](const ir::Op& op) {
    for (const ir::Value value : op.operands) ++uses_[value.id];
  });
}

// A suffix keeps the source's names clear of each other and of C's own words.
std::string CPrinter::unique(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of('_'), name.size()));
  const std::string stem = ascii_name(name);
  const int count = ++name_counts_[stem];
  return stem.empty() || std::isdigit(stem[0]) != 0 ? text("v{}{}", stem.empty() ? "" : text("{}x", stem), count)
                                                    : text("{}_{}", stem, count);
}

std::string CPrinter::define(const std::string& name, std::string_view definition) {
  if (defined_.insert(name).second) definitions_.append(definition).append("\n");
  return name;
}

std::string CPrinter::helper(const std::string& name, std::string_view head, std::string_view rest) {
  return define(name, text("{}{}{} {}", head, head.empty() ? "" : "\n", dialect_.qualifiers, rest));
}

std::string CPrinter::quoted(std::string_view content) {
  std::string result = "\"";
  for (const char c : content) {
    const bool plain = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?';
    result += plain ? std::string(1, c) : text("\\{:03o}", static_cast<unsigned char>(c));
  }
  return result + "\"";
}

std::string CPrinter::type_name(ir::Type type) {
  if (type.is_pointer()) return pointer_type(type);
  if (type.lanes == 1 && type.size() == 8 && is_integer(type.dtype))
    return text("{}{}", is_signed_integer(type.dtype) ? "" : "unsigned ", dialect_.long_integer);
  return type.lanes > 1 ? vector_type(type) : std::string(scalar_names.at(static_cast<int>(type.dtype)));
}

std::string CPrinter::pointer_type(ir::Type type) { return type_name(type.in(ir::Space::value)) + "*"; }

// plan_memory has put the tiles first.
std::int64_t CPrinter::shared_offset(const ir::Op& allocation) const {
  std::int64_t offset = 0;
  for (const ir::Op* op = kernel_->body.ops.data(); op != &allocation; ++op) offset += passes::footprint(*kernel_, *op);
  return offset;
}

std::string CPrinter::bit_cast(ir::Type to, const std::string& value) {
  helper("bit_cast", "template <class To, class From>",
         "To bit_cast(From from) { To to; memcpy(&to, &from, sizeof to); return to; }");
  return text("bit_cast<{}>({})", type_name(to), value);
}

std::string CPrinter::literal(DType dtype, ir::Bits bits) {
  if (dtype == DType::boolean) return bits != 0 ? "true" : "false";
  if (dtype == DType::float32 || dtype == DType::float64) {
    const bool single = dtype == DType::float32;
    const double value = load_number(&bits, dtype);
    if (!std::isfinite(value)) return bit_cast({dtype}, text("{:#x}u{}", bits, single ? "" : long_suffix()));
    const std::string digits = single ? text("{:#}f", static_cast<float>(value)) : text("{:#}", value);
    return std::signbit(value) ? text("({})", digits) : digits;
  }
  const std::int64_t value = ir::integer_of(dtype, bits);
  if (dtype == DType::uint32) return value < 256 ? text("{}u", value) : text("{:#x}u", value);
  const bool plain = value >= 0 && (dtype == DType::int32 || dtype == DType::int64);
  if (plain) return text("{}{}", value, dtype == DType::int64 ? long_suffix() : "");
  return value < 0 && value > -1024 ? text("(({}){})", type_name({dtype}), value)
                                    : text("(({}){:#x})", type_name({dtype}), bits);
}

std::string CPrinter::whole(ir::Value value) {
  const ir::ValueInfo& info = kernel_->info(value);
  return info.constant ? literal(info.type.dtype, *info.constant) : spellings_[value.id];
}

std::string CPrinter::operand(ir::Value value) {
  return inlined_[value.id] ? text("({})", whole(value)) : whole(value);
}

std::string CPrinter::pointee(ir::Value pointer) {
  return subscripts_.contains(pointer.id) ? subscripts_[pointer.id] : "*" + operand(pointer);
}

std::string CPrinter::declare(ir::Value value) {
  spellings_[value.id] = unique(kernel_->info(value).name);
  return text("{} {}", type_name(kernel_->type(value)), spellings_[value.id]);
}

std::string CPrinter::arithmetic(const ir::Op& op) {
  const ir::Type type = kernel_->type(op.operands[0]);
  const auto through = [&](std::string_view result) {
    const std::string name =
        text("{}_{}{}", name_of(op.code), short_name_of(type.dtype), type.lanes > 1 ? text("x{}", type.lanes) : "");
    helper(name, "", text("{0} {1}({0} a, {0} b) {{ return {2}; }}", type_name(type), name, result));
    return text("{}({}, {})", name, whole(op.operands[0]), whole(op.operands[1]));
  };
  switch (op.code) {
    case OpCode::minimum: return through("a < b ? a : b");
    case OpCode::maximum: return through("a > b ? a : b");
    case OpCode::floor_divide:
      return through("b == 0 ? 0 : b < 0 && b == -1 ? 0ul - a : a / b - (a % b != 0 && (a ^ b) < 0)");
    case OpCode::modulo:
      return through("b == 0 || (b < 0 && b == -1) ? 0 : a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0)");
    default: break;
  }
  const std::string result =
      text("{} {} {}", operand(op.operands[0]), operator_signs.at(static_cast<int>(op.code)), operand(op.operands[1]));
  const bool promoted = type.lanes == 1 && type.size() < 4 && !is_comparison(op.code);
  return promoted ? text("({})({})", type_name(type), result) : result;
}

std::string CPrinter::printf_arguments(const ir::Op& print) {
  std::string pattern;
  std::string values;
  auto next = print.operands.begin();
  for (const char c : print.text) {
    if (c != ir::hole) {
      pattern += c == '%' ? "%%" : std::string(1, c);
      continue;
    }
    const DType dtype = kernel_->type(*next).dtype;
    pattern += dtype == DType::float64 ? "%g" : text("%{}{}", long_suffix(), dtype == DType::int64 ? 'd' : 'u');
    values += ", " + whole(*next++);
  }
  return quoted(pattern) + values;
}

std::string CPrinter::swap_half(const ir::Op& atomic, std::string_view swap) {
  const ir::Type place = kernel_->type(atomic.operands[0]);
  const std::string name = place.space == ir::Space::shared ? "swap_half_shared" : "swap_half";
  helper(name, "",
         text(R"({0} {1}({2} place, {0} expected, {0} wanted) {{
  int is_upper = (size_t)place / 2 % 2, shift = 16 * is_upper;
  for ({3} others = 0;;) {{
    {3} old = others | ({3})expected << shift;
    {3} found = {4}(({5})(place - is_upper), old, others | ({3})wanted << shift);
    if (found == old || ({0})(found >> shift) != expected) return found >> shift;
    others = found & ~(0xFFFFu << shift);
  }}
}})",
              type_name(place.scalar()), name, type_name(place), type_name({DType::uint32}), swap,
              type_name(place.with(DType::uint32))));
  return text("{}({}, {}, {})", name, whole(atomic.operands[0]), whole(atomic.operands[2]), whole(atomic.operands[1]));
}

std::string CPrinter::swap_loop(const ir::Op& atomic, std::string_view swap) {
  if (is_swap(atomic))
    return text("{}({}, {}, {})", swap, whole(atomic.operands[0]), whole(atomic.operands[2]),
                whole(atomic.operands[1]));
  const ir::Type type = kernel_->type(atomic.operands[1]);
  const ir::Type place = kernel_->type(atomic.operands[0]);
  const ir::Type word{type.size() == 4 ? DType::uint32 : DType::uint64};
  const auto code = static_cast<OpCode>(atomic.number);
  const std::string name = text("atomic_{}_{}{}", name_of(code), short_name_of(type.dtype),
                                place.space == ir::Space::shared ? "_shared" : "");
  const std::string_view combined = code == OpCode::add       ? "old + value"
                                    : code == OpCode::minimum ? "old < value ? old : value"
                                                              : "old > value ? old : value";
  helper(name, "",
         text(R"({0} {1}({6} place, {0} value) {{
  for ({2} expected = 0;;) {{
    {0} old = {3};
    {2} found = {4}(({7})place, expected, {5});
    if (found == expected) return old;
    expected = found;
  }}
}})",
              type_name(type), name, type_name(word), bit_cast(type, "expected"), swap,
              bit_cast(word, std::string(combined)), type_name(place), type_name(word.in(place.space))));
  return text("{}({}, {})", name, whole(atomic.operands[0]), whole(atomic.operands[1]));
}

std::string CPrinter::form_expression(const ir::Instruction& instruction,
                                      const std::function<std::string(ir::Value)>& passed) {
  return join(instruction.forms[0].pieces, "", [&](const ir::NativeForm::Piece& piece) {
    return piece.text + (!piece.operand                            ? ""
                         : piece.operand == ir::NativeForm::result ? "result"
                                                                   : passed(*piece.operand));
  });
}

std::string CPrinter::form_assembly(const ir::Instruction& instruction, std::string_view escaped, const Binding& bound,
                                    std::vector<std::string> clobbers) {
  const ir::NativeForm& form = instruction.forms[0];
  std::vector<std::string> operands(instruction.body.yields.size());
  std::map<ir::Value, std::size_t> positions;
  if (!operands.empty()) positions = {{ir::NativeForm::result, 0}, {form.updates.value_or(ir::NativeForm::result), 0}};
  std::string pattern;
  bool touches_memory = false;
  for (const auto& [words, value] : form.pieces) {
    for (const char c : words)
      pattern += escaped.find(c) == std::string_view::npos ? std::string(1, c) : text("%{}", c);
    if (!value) continue;
    if (positions.try_emplace(*value, operands.size()).second) {
      const auto [constraint, given] = bound(kernel_->type(*value), whole(*value));
      operands.push_back(text("\"{}\"({})", constraint, given));
      touches_memory |= kernel_->type(*value).is_pointer() && instruction.effect != ir::Effect::hint;
    }
    pattern += text("%{}", positions[*value]);
  }
  const bool several = pattern.find_first_of(";\n") != std::string::npos;  // then the result may be written early
  for (const ir::Value result : instruction.body.yields) {
    operands[0] = text("\"{}{}{}\"(result)", form.updates ? "+" : "=", several ? dialect_.early : "",
                       bound(kernel_->type(result), "result").first);
  }
  const std::size_t outputs = instruction.body.yields.size();
  if (touches_memory) clobbers.emplace_back("memory");
  return text("__asm__{}({} : {} : {}{})", instruction.pure ? "" : " volatile", quoted(pattern),
              join(std::span(operands).first(outputs), ", "), join(std::span(operands).subspan(outputs), ", "),
              clobbers.empty() ? "" : " : " + join(clobbers, ", ", quoted));
}

std::string CPrinter::cast(const ir::Op& op) {
  const ir::Type from = kernel_->type(op.operands[0]);
  const ir::Type to = kernel_->type(op.result.value_or(op.operands[0]));
  if (from.lanes > 1 || is_narrow_float(from.dtype) || is_narrow_float(to.dtype)) return special(op);
  if (!is_float(from.dtype) || !is_integer(to.dtype)) return text("({}){}", type_name(to), operand(op.operands[0]));
  const ir::Bits all = ir::bits_of_integer(to.dtype, -1);
  const ir::Bits high = is_signed_integer(to.dtype) ? all >> 1 : all;
  const std::string name = text("{}_to_{}", short_name_of(from.dtype), short_name_of(to.dtype));
  helper(name, "",
         text("{0} {1}({2} x) {{ return x != x ? 0 : x <= ({2}){3} ? {3} : x >= ({2}){4} ? {4} : ({0})x; }}",
              type_name(to), name, type_name(from), literal(to.dtype, all ^ high), literal(to.dtype, high)));
  return text("{}({})", name, whole(op.operands[0]));
}

std::string CPrinter::call(const ir::Op& op) {
  const auto [entry, is_new] = instruction_names_.try_emplace(op.number);
  if (is_new) {
    const ir::Instruction& instruction = kernel_->callee(op);
    const std::string result = op.result ? type_name(kernel_->type(*op.result)) : "void";
    const std::string parameters =
        join(instruction.body.arguments, ", ", [&](ir::Value value) { return declare(value); });
    const std::optional<ir::Value> updates = instruction.forms[0].updates;
    const std::string head = op.result ? text("  {} result{};\n", result, updates ? " = " + whole(*updates) : "") : "";
    const std::string body = text("{}  {};\n{}", head, assembly(instruction), op.result ? "  return result;\n" : "");
    entry->second = unique(instruction.name);
    helper(entry->second, "", text("{} {}({}) {{\n{}}}", result, entry->second, parameters, body));
  }
  return text("{}({})", entry->second, join(op.operands, ", ", [&](ir::Value value) { return whole(value); }));
}

std::string CPrinter::expression(const ir::Op& op) {
  const std::vector<ir::Value>& in = op.operands;
  if (is_binary(op.code)) return arithmetic(op);
  switch (op.code) {
    case OpCode::select: return text("{} ? {} : {}", operand(in[0]), operand(in[1]), operand(in[2]));
    case OpCode::cast: return cast(op);
    case OpCode::offset: return text("{} + {}", operand(in[0]), operand(in[1]));
    case OpCode::call: return call(op);
    case OpCode::bitcast: {
      const ir::Type to = kernel_->type(op.result.value_or(in[0]));
      if (type_name(to) == type_name(kernel_->type(in[0]))) return whole(in[0]);
      return to.is_pointer() ? text("({}){}", type_name(to), operand(in[0])) : bit_cast(to, whole(in[0]));
    }
    default: return special(op);
  }
}

std::string CPrinter::statement(const ir::Op& op, int depth) {
  const std::string margin(static_cast<std::size_t>(2 * depth), ' ');
  const auto inner = [&](int region) { return statements(op.regions[region], depth + 1); };
  if (op.code == OpCode::for_loop) {
    const ir::Value counter = op.regions[0].arguments[0];
    const std::string declaration = declare(counter);
    const std::string head =
        text("for ({} = {}; {} {} {}; {} += {})", declaration, whole(op.operands[0]), whole(counter),
             op.number > 0 ? "<" : ">", operand(op.operands[1]), whole(counter), op.number);
    const std::string body = turn_start(op, margin) + inner(0);
    const bool may_wrap = std::abs(op.number) > 1 && kernel_->type(counter).size() == 4;
    const std::string guard = text("{}  if ({} + {}{} {} {}) break;\n", margin, whole(counter), op.number,
                                   long_suffix(), op.number > 0 ? ">=" : "<=", operand(op.operands[1]));
    const std::string pragma = text("{}#pragma unroll{}\n", margin, op.unrolling == ir::Unrolling::never ? " 1" : "");
    return text("{4}{0}{1} {{\n{2}{3}{0}}}\n", margin, head, body, may_wrap ? guard : "",
                op.unrolling == ir::Unrolling::open ? "" : pragma);
  }
  if (op.code == OpCode::while_loop) {
    const std::string test = turn_start(op, margin) + inner(0);
    return text("{0}while (true) {{\n{1}{0}  if (!{2}) break;\n{3}{0}}}\n", margin, test,
                operand(op.regions[0].yields[0]), inner(1));
  }
  if (op.code == OpCode::if_else) {
    const std::string first = text("{0}if ({1}) {{\n{2}{0}}}", margin, whole(op.operands[0]), inner(0));
    return op.regions[1].ops.empty() ? first + "\n" : text("{1} else {{\n{2}{0}}}\n", margin, first, inner(1));
  }
  if (!op.result) return text("{}{};\n", margin, expression(op));
  const int id = op.result->id;
  if (op.code == OpCode::allocate && (kernel_->type(*op.result).space == ir::Space::local || special(op).empty())) {
    spellings_[id] = unique(kernel_->info(*op.result).name);
    const ir::Type element = kernel_->type(*op.result).in(ir::Space::value);
    const int alignment = op.number * element.size() >= dialect_.line_size ? dialect_.line_size : 16;
    const std::string stored = pointer_type(kernel_->type(*op.result));
    return text("{}{} {}[{}] __attribute__((aligned({})));\n", margin, stored.substr(0, stored.size() - 1),
                spellings_[id], op.number, std::max(alignment, std::min(element.size(), dialect_.line_size)));
  }
  const std::string value = expression(op);
  const bool is_register = op.code == OpCode::offset && kernel_->type(*op.result).space == ir::Space::local &&
                           kernel_->info(op.operands[1]).constant;
  inlined_[id] = (uses_[id] == 1 || is_register) && kernel_->is_pure(op) && kernel_->info(*op.result).name.empty() &&
                 value.size() <= longest_inline;
  if (!inlined_[id]) return text("{}{} = {};\n", margin, declare(*op.result), value);
  spellings_[id] = value;
  if (op.code == OpCode::offset) subscripts_[id] = text("{}[{}]", operand(op.operands[0]), whole(op.operands[1]));
  return "";
}

std::string CPrinter::statements(const ir::Region& region, int depth) {
  std::string result;
  for (const ir::Op& op : region.ops) result += statement(op, depth);
  return result;
}

}  // namespace bitlathe::codegen
