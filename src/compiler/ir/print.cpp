#include "compiler/ir/print.hpp"

#include <bit>
#include <set>
#include <unordered_map>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/ir/arithmetic.hpp"

namespace bitlathe::ir {
namespace {

std::string described(const Tile& tile) {
  return text("<{}{}{}{}{}>", bracketed(tile.shape), tile.spread ? " as " + tile.spread->to_string() : "",
              tile.span > 0 ? text(" swizzle={}", tile.span) : "",
              tile.stages > 1 ? text(" stages={}", tile.stages) : "", tile.has_producer ? " producer" : "");
}

class Printer {
 public:
  explicit Printer(const Kernel& kernel) : kernel_(&kernel) {}

  std::string run() {
    out_ = text("kernel {} threads={} cluster={} shared={}\n", kernel_->name, kernel_->threads, kernel_->cluster,
                kernel_->shared_size);
    for (const Parameter& parameter : kernel_->parameters) {
      if (parameter.kind == Parameter::Kind::absent) continue;
      out_ += text("  parameter {}({}){}{}\n", parameter.name, declared(parameter.values),
                   parameter.read ? " read" : "", parameter.written ? " written" : "");
    }
    out_ += "  setup";
    print_region(kernel_->setup, 1);
    out_ += "\n  body";
    print_region(kernel_->body, 1);
    while (!waiting_.empty()) print_instruction(waiting_.extract(waiting_.begin()).value());
    return out_ + "\n";
  }

 private:
  std::string name(Value value) {
    const ValueInfo& info = kernel_->info(value);
    if (info.constant)
      return text("{}:{}", show_number(info.type.dtype, *info.constant), short_name_of(info.type.dtype));
    const std::size_t number = numbers_.try_emplace(value.id, numbers_.size()).first->second;
    return info.name.empty() ? text("%{}", number) : text("%{}.{}", info.name, number);
  }

  std::string named(const std::vector<Value>& values) {
    return join(values, ", ", [&](Value value) { return name(value); });
  }

  std::string declared(const std::vector<Value>& values) {
    return join(values, ", ",
                [&](Value value) { return text("{}: {}", name(value), kernel_->type(value).to_string()); });
  }

  void print_instruction(std::int64_t index) {
    const Instruction& instruction = kernel_->instructions[index];
    printed_.insert(index);
    out_ += text("\n  instruction {}.{}", instruction.name, index);
    for (const NativeForm& form : instruction.forms) out_ += text(" [{}]", form.needs.back());
    print_region(instruction.body, 1);
  }

  void print_region(const Region& region, std::size_t depth) {
    out_ += region.arguments.empty() ? " {\n" : text(" ({}) {{\n", declared(region.arguments));
    const std::string indent(2 * depth, ' ');
    for (const Op& op : region.ops) {
      out_ += indent + "  ";
      print_op(op);
      for (const Region& inner : op.regions) print_region(inner, depth + 1);
      out_ += "\n";
    }
    if (!region.yields.empty()) out_ += text("{}  yield {}\n", indent, named(region.yields));
    out_ += indent + "}";
  }

  void print_op(const Op& op) {
    if (op.result) out_ += declared({*op.result}) + " = ";
    out_ += name_of(op.code);
    if (op.code == OpCode::call) {
      out_ += text(" {}.{}", kernel_->callee(op).name, op.number);
      if (!printed_.contains(op.number)) waiting_.insert(op.number);
    } else if (is_on_tiles(op.code)) {
      out_ += described(kernel_->tiles[op.number]) + (op.text.empty() ? "" : " by " + op.text);
    } else if (op.result && kernel_->is_tile(*op.result)) {
      out_ += described(kernel_->tile(*op.result));
    } else if (op.number != 0 || op.code == OpCode::extract || op.code == OpCode::block_index) {
      out_ += text("<{}>", op.number);
    }
    if (op.stages > 1) out_ += text(" stages={}", op.stages);
    if (!op.operands.empty()) out_ += " " + named(op.operands);
  }

  const Kernel* kernel_;
  std::string out_;
  std::unordered_map<int, std::size_t> numbers_;
  std::set<std::int64_t> waiting_;  // instructions that are called and not yet printed
  std::set<std::int64_t> printed_;
};

}  // namespace

std::string print(const Kernel& kernel) { return Printer(kernel).run(); }

std::string message_of(const Kernel& kernel, const Op& op, const std::function<Bits(std::size_t)>& operand) {
  std::string message;
  std::size_t next = op.code == OpCode::assertion ? 1 : 0;
  for (const char c : op.text) {
    if (c != hole) {
      message += c;
      continue;
    }
    const DType dtype = kernel.type(op.operands[next]).dtype;
    const Bits bits = operand(next++);
    message += dtype == DType::float64 ? text("{:g}", std::bit_cast<double>(bits)) : show_number(dtype, bits);
  }
  return message;
}

std::string failure_of(const Op& assertion) {
  return assertion.where.annotate("this assertion fails" + assertion.text.substr(0, assertion.text.find(" (with ")));
}

}  // namespace bitlathe::ir
