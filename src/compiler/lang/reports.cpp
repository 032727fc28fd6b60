// `assert` and `print`.
#include <algorithm>

#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

constexpr std::size_t max_printed = 32;  // numbers in one call of CUDA's printf

std::string without_holes(std::string words) {
  std::erase(words, ir::hole);
  return words;
}

// A tuple is a sentence, of which the strings stand as they are.
std::string sentence(Elaborator& e, const Object& message) {
  return without_holes(join(message.is<Tuple>() ? e.items_of(message) : Objects{message}, " ", [&](const Object& part) {
    return part.is<std::string>() ? *part.get<std::string>() : e.describe(part);
  }));
}

// Adds what a failed assertion should show of the names in its condition.
void quote(Elaborator& e, const Node& node, ir::Op& assertion, std::vector<std::string>& quotes) {
  for (const Node& child : node.children) quote(e, child, assertion, quotes);
  const Object* named = node.kind == Node::Kind::name ? e.find(node.text) : nullptr;
  if (named == nullptr || !(named->is<Tensor>() || (named->is_number() && e.type_of(*named).lanes == 1))) return;
  const Objects numbers = named->is<Tensor>() ? named->get<Tensor>()->shape : Objects{*named};
  const std::string holes = join(numbers, ", ", [](const Object&) { return std::string(1, ir::hole); });
  const std::string line =
      named->is<Tensor>() ? text("{}.shape = ({})", node.text, holes) : text("{} = {}", node.text, holes);
  if (std::ranges::count(quotes, line) > 0) return;
  quotes.push_back(line);
  for (const Object& number : numbers) assertion.operands.push_back(e.value_of(number));
}

void spell(Elaborator& e, const Object& item, ir::Op& print) {
  if (!item.is<ir::Value>() && !item.is<Tuple>()) {
    print.text += sentence(e, item);
  } else if (item.is<Tuple>() || e.type_of(item).lanes > 1) {
    std::string_view gap;
    print.text += '(';
    for (const Object& part : e.items_of(item)) {
      print.text += std::exchange(gap, ", ");
      spell(e, part, print);
    }
    print.text += ')';
  } else {
    const DType dtype = e.type_of(item).dtype;
    print.operands.push_back(e.convert(item, {is_float(dtype)          ? DType::float64
                                              : dtype == DType::uint64 ? dtype
                                                                       : DType::int64}));
    print.text += ir::hole;
  }
}

}  // namespace

void Elaborator::assertion(const Node& node) {
  const Object condition = evaluate(node[0]);
  if (condition == Object{true}) return;
  const auto check = [&](const Objects& given) {
    const Object holds = truth(given[0]);
    if (holds == Object{true}) return Object{};
    const std::string message = node[1].present() ? sentence(*this, evaluate(node[1])) : "";
    ir::Op op{.code = ir::OpCode::assertion, .text = message.empty() ? "" : ": " + message};
    if (holds == Object{false}) throw error("{}", speaks_for_caller_ ? message : "this assertion fails" + op.text);
    if (!in_grid() && builder.depth() != 1)
      throw error("before `with T.grid(...)`, an assertion on run-time values must stand outside any branch");
    op.operands = {value_of(holds)};
    std::vector<std::string> quotes;
    if (!speaks_for_caller_) quote(*this, node[0], op, quotes);
    if (!quotes.empty()) op.text += text(" (with {})", join(quotes, ", "));
    builder.emit(std::move(op));
    return Object{};
  };
  is_fragment(condition) ? map({condition}, check) : check({condition});
}

Object print(Elaborator& e, Arguments& arguments) {
  if (!e.in_grid()) throw e.error("print can only run inside `with T.grid(...)`");
  const Objects items = arguments.rest();
  const Object separator = arguments.optional("sep").value_or(Object{std::string(" ")});
  const Object end = arguments.optional("end").value_or(Object{std::string("\n")});
  ir::Op op{ir::OpCode::print};
  const auto flush = [&] {
    if (op.operands.size() > max_printed) throw e.error("one print takes up to {} numbers", max_printed);
    if (!op.text.empty()) e.builder.emit(std::exchange(op, {ir::OpCode::print}));
  };
  for (const Object& item : items) {
    if (&item != items.data()) op.text += sentence(e, separator);
    if (item.is<Tensor>()) {
      flush();
      e.call_library("operations", "_print", {item});
    } else {
      spell(e, item, op);
    }
  }
  op.text += sentence(e, end);
  flush();
  return {};
}

}  // namespace bitlathe::lang
