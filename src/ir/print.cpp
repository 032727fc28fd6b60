#include "ir/print.hpp"

#include <set>
#include <unordered_map>

#include "ir/arithmetic.hpp"
#include "support/text.hpp"
#include "types/dtype.hpp"

namespace bitlathe::ir {
namespace {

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
    for (const NativeForm& form : instruction.forms) out_ += text(" [{}]", form.needs);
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
    } else if (op.number != 0 || op.code == OpCode::extract || op.code == OpCode::block_index) {
      out_ += text("<{}>", op.number);
    }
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

}  // namespace bitlathe::ir
