#include "graph/emit/kernel_text.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "graph/functions.hpp"
#include "graph/group.hpp"

namespace bitlathe::graph {
namespace {

std::string type_of(DType dtype) { return text("T.{}", name_of(dtype)); }

std::string names_of(const KernelText::Parameters& parameters) {
  return join(parameters, ", ", [](const auto& parameter) { return parameter.first; });
}

}  // namespace

Expr flattened(const Expr& root) {
  return rewrite(root, [](const Expr& expr) -> Expr {
    if (expr->kind != Kind::load) return nullptr;
    const Expr offset = flattened(weighted_sum(expr->operands, expr->tensor->strides));
    return make({.kind = Kind::load, .dtype = expr->dtype, .operands = {offset}, .tensor = expr->tensor});
  });
}

void KernelText::note_index(const Size& bound) {
  if (bound > most_on_gpu || bound < -most_on_gpu) beyond_gpus = bound;
}

std::string KernelText::number(const Size& value) {
  note_index(value);
  if (value.is_fixed()) return std::to_string(value.hint());
  const auto place = std::ranges::find(sizes, value.identity(), &Size::identity) - sizes.begin();
  if (place == std::ssize(sizes)) sizes.push_back(value);
  return text("n{}", place);
}

std::string KernelText::numbers(const Sizes& given) {
  return text("({})", join(given, ", ", [&](const Size& one) { return number(one); }));
}

std::string tiling(const Shape& sizes) {
  return join(sizes, ", ", [](std::int64_t size) { return std::to_string(size); });
}

std::string KernelText::constant(const Expr& expr) {
  const double real = *known_number(expr);
  std::string digits = text("{:#}", real);
  if (!is_float(expr->dtype)) {
    digits = text("T.int64(~{})", ~*known_integer(expr));
    if (*known_integer(expr) >= 0) digits = std::to_string(*known_integer(expr));
  } else if (!std::isfinite(real)) {
    digits = std::isnan(real) ? "T.nan" : real > 0 ? "T.inf" : "-T.inf";
  }
  return text("{}({})", type_of(expr->dtype), digits);
}

std::string KernelText::combiner(Function function, DType dtype) {
  const std::string_view name = function == Function::add        ? "add"
                                : function == Function::multiply ? "multiply"
                                : function == Function::maximum  ? "maximum"
                                                                 : "minimum";
  return text("F.{}, {}", name, constant(identity_of(function, dtype)));
}

std::string KernelText::array(Tensor& tensor) {
  if (std::ranges::count(tensors, &tensor) == 0) tensors.push_back(&tensor);
  return text("t{}", std::ranges::find(tensors, &tensor) - tensors.begin());
}

std::string KernelText::place(Tensor& tensor, const Expr& offset) {
  return text("{}[{}]", array(tensor), offset->kind == Kind::number ? number(offset->low) : names_.at(offset->key));
}

// An index has the target's own integer type.
std::string KernelText::value(const Expr& expr) {
  if (expr->kind == Kind::number) return constant(expr);
  return expr->is_index ? text("T.int64({})", names_.at(expr->key)) : names_.at(expr->key);
}

std::string KernelText::spell(const Expr& expr) {
  const auto index = [&](std::size_t position) {
    const Expr& operand = expr->operands[position];
    return operand->kind == Kind::number ? number(operand->low) : names_.at(operand->key);
  };
  const auto in = [&](std::size_t position) {
    return value(expr->operands[std::min(position, expr->operands.size() - 1)]);
  };
  const auto with_number = [&](fmt::string_view pattern) {
    const std::string first = expr->kind == Kind::checked ? in(0) : index(0);
    return text(fmt::runtime(pattern), first, number(expr->numbers[0]));
  };
  const auto of_code = [&](std::string_view function, const Expr& code) -> std::optional<std::string> {
    const std::optional<Quantized> made = as_quantized(code);
    if (!made) return std::nullopt;
    return text("F.{}({}, {}, {})", function, value(made->steps), made->zero, type_of(code->dtype));
  };
  for (const Size& bound : expr->is_index ? Sizes{expr->low, expr->high} : Sizes{}) note_index(bound);
  std::vector<std::string> parts;
  switch (expr->kind) {
    case Kind::size: return number(expr->numbers[0]);
    case Kind::sum:
      for (std::size_t i = 0; i < expr->operands.size(); ++i)
        parts.push_back(identical(expr->numbers[i], 1) ? index(i)
                                                       : text("{} * {}", index(i), number(expr->numbers[i])));
      if (!identical(expr->numbers.back(), 0)) parts.push_back(number(expr->numbers.back()));
      return join(parts, " + ");
    case Kind::quotient:
      return with_number(!surely_at_most(0, expr->operands[0]->low) ? "{} // {}" : "F.quotient({}, {})");
    case Kind::remainder:
      return with_number(!surely_at_most(0, expr->operands[0]->low) ? "{} % {}" : "F.remainder({}, {})");
    case Kind::clamped: return with_number("min(max({}, 0), {} - 1)");
    case Kind::checked: return with_number("F.checked({}, {})");
    case Kind::inside: return with_number("({0} >= 0) & ({0} < {1})");
    case Kind::load: return text("{}({})", type_of(expr->dtype), place(*expr->tensor, expr->operands[0]));
    case Kind::field:
      parts = {in(0), index(1)};
      return text("F.field({}, {}, {})", join(parts, ", "), expr->numbers[0], type_of(expr->dtype));
    case Kind::cast:
      if (const auto code = of_code("quantized", expr)) return *code;
      if (expr->operands[0]->dtype == DType::float32 && is_integer(expr->dtype) && size_of(expr->dtype) <= 2)
        return text("F.narrowed({}, {}, {})", in(0), type_of(expr->dtype), spelled(is_signed_integer(expr->dtype)));
      return text("{}({})", type_of(expr->dtype), in(0));
    case Kind::bitcast: return text("T.bitcast({}, {})", in(0), type_of(expr->dtype));
    case Kind::dequantize:
      parts = {text("T.float32({})", in(0)), in(1), in(2)};
      if (const auto steps = of_code("saturated", expr->operands[0])) {  // which spares the way to a byte and back
        const Expr zero = expr->operands[1] - as_quantized(expr->operands[0])->zero;
        if (known_number(zero)) std::tie(parts[0], parts[1]) = std::pair(*steps, constant(zero));
      }
      return text("{}(({} - {}) * {})", type_of(expr->dtype), parts[0], parts[1], parts[2]);
    default: parts = {in(0), in(1), expr->kind == Kind::apply ? "" : in(2)};
  }
  // These give their second operand if either is NaN, and are one instruction.
  const bool is_bound = (applies(expr, Function::maximum) || applies(expr, Function::minimum)) &&
                        is_float(expr->dtype) && !std::isnan(known_number(expr->operands[1]).value_or(NAN));
  if (is_bound) return text("{}({}, {})", expr->function == Function::maximum ? "max" : "min", parts[1], parts[0]);
  const std::string_view pattern = expr->kind == Kind::select ? "F.select({}, {}, {})" : spelling_of(expr->function);
  return text(fmt::runtime(pattern), parts[0], parts[1], parts[2]);
}

std::string KernelText::compute(const Expr& root, const Parameters& parameters) {
  names_.clear();
  for (const auto& [name, expr] : parameters) names_[expr->key] = name;
  std::string lines;
  visit(root, [&](const Expr& expr) {
    if (expr->kind == Kind::number || names_.contains(expr->key)) return;
    const std::string spelling = spell(expr);
    const std::string name = text("v{}", names_.size());
    lines += text("        {} = {}\n", names_[expr->key] = name, spelling);
  });
  return lines;
}

void KernelText::define(std::string_view name, const Parameters& parameters, const Expr& result) {
  const std::string lines = compute(result, parameters);
  body_ += text("    def {}({}):\n{}        return {}\n\n", name, names_of(parameters), lines, value(result));
}

void KernelText::define_line(std::string_view name, const Parameters& parameters, const Parameters& more,
                             const Expr& result) {
  names_.clear();
  std::set<Key> varying;
  for (const auto& [parameter, expr] : parameters) names_[expr->key] = parameter;
  for (const auto& [parameter, expr] : more) {
    if (expr->kind != Kind::number) names_[*varying.insert(expr->key).first] = parameter;
  }
  std::array<std::string, 2> lines;
  visit(result, [&](const Expr& expr) {
    if (expr->kind == Kind::number || names_.contains(expr->key)) return;
    const bool varies =
        std::ranges::any_of(expr->operands, [&](const Expr& one) { return varying.contains(one->key); });
    if (varies) varying.insert(expr->key);
    const std::string spelling = spell(expr);
    const std::string own = text("v{}", names_.size());
    lines.at(varies ? 1 : 0) += text("{:{}}{} = {}\n", "", varies ? 12 : 8, names_[expr->key] = own, spelling);
  });
  body_ += text("    def {}({}):\n{}\n        def of({}):\n{}            return {}\n\n        return of\n\n", name,
                names_of(parameters), lines[0], names_of(more), lines[1], value(result));
}

void KernelText::define_store(const Parameters& parameters, Tensor& tensor, const Expr& offset) {
  const std::string lines = compute(offset, parameters);
  body_ +=
      text("    def store({}, value):\n{}        {} = value\n\n", names_of(parameters), lines, place(tensor, offset));
}

void KernelText::define_update(const Parameters& parameters, Tensor& tensor, const Expr& offset, const Expr& added,
                               Function combine, bool is_atomic) {
  define("added", parameters, added);
  const std::string lines = compute(offset, parameters);
  const std::string target = place(tensor, offset);
  const std::string other = text("added({})", names_of(parameters));
  const std::string both =
      text(fmt::runtime(spelling_of(combine)), text("{}({})", type_of(added->dtype), target), other);
  body_ += text("    def update({}):\n{}        {}\n\n", names_of(parameters), lines,
                is_atomic ? text("T.atomic_add({}, {})", target, other) : text("{} = {}", target, both));
}

// The lines for the run, and those for each lane.
std::array<std::string, 2> KernelText::compute_run(const Expr& root, const Parameters& parameters, const Runs& runs) {
  names_ = {{runs.lane()->key, "lane"}};
  for (const auto& [name, expr] : parameters) names_[expr->key] = name;
  std::array<std::string, 2> lines;
  std::set<Key> of_lanes;
  const auto add = [&](const auto& again, const Expr& expr) -> void {
    const auto is_of_lane = [&](const Expr& operand) { return of_lanes.contains(operand->key); };
    if (expr->kind == Kind::argument || depends_on(expr, runs.lane()) ||
        std::ranges::any_of(expr->operands, is_of_lane))
      of_lanes.insert(expr->key);
    if (expr->kind == Kind::number || names_.contains(expr->key)) return;
    const Expr start = expr->kind == Kind::load ? runs.start(*expr->tensor, expr->operands[0]) : nullptr;
    if (start) visit(start, [&](const Expr& one) { again(again, one); });
    const std::string name = text("v{}", names_.size());
    if (start) {
      lines[0] += text("        {} = T.load({}, {}[{}])\n", name, place(*expr->tensor, start),
                       type_of(expr->tensor->storage), runs.width());
      names_[expr->key] = text("{}({}[lane])", type_of(expr->dtype), name);
    } else {
      lines.at(is_of_lane(expr) ? 1 : 0) += text("{:{}}{} = {}\n", "", is_of_lane(expr) ? 12 : 8, name, spell(expr));
      names_[expr->key] = name;
    }
  };
  visit(root, [&](const Expr& expr) { add(add, expr); });
  return lines;
}

void KernelText::define_run(std::string_view name, const Parameters& parameters, const Runs& runs,
                            const Parameters& more, const Expr& result) {
  Parameters all = parameters;
  all.insert(all.end(), more.begin(), more.end());
  const Expr root = runs.cut(result);
  const auto [once, each] = compute_run(root, all, runs);
  body_ += text("    def {}({}):\n{}\n        def of(lane, {}):\n{}            return {}\n\n        return of\n\n",
                name, names_of(parameters), once, names_of(more), each, value(root));
}

void KernelText::define_run_store(const Parameters& parameters, const Runs& runs, Tensor& tensor, const Expr& offset) {
  const Expr in_runs = runs.cut(offset);
  const Expr start = runs.start(tensor, in_runs);
  const auto [once, each] = compute_run(start ? start : in_runs, parameters, runs);
  body_ += text("    def store({}, values):\n{}", names_of(parameters), once);
  body_ += start ? text("        F.store_run({}, values)\n\n", place(tensor, start))
                 : text("        for lane, value in enumerate(values):\n{}            {} = value\n\n", each,
                        place(tensor, in_runs));
}

void KernelText::add_cpu_grid(std::string_view work, std::string_view arguments) {
  body_ += text("    work = L.{}\n    with T.grid(work.blocks, threads=1) as block:\n        work.run(block, {})\n",
                work, arguments);
}

// To change a grid in a CUDA graph takes the host as long as a small kernel runs. So such a kernel has the same grid
// for all sizes of its segment, and the blocks that are left over end at once.
void KernelText::add_gpu_grid(std::string_view work, std::string_view arguments, const GpuGrid& grid) {
  constexpr std::int64_t most_steady = 1024;
  std::string blocks = "work.blocks";
  std::string run = text("work.run(F.in_order(block, work.blocks, {}, backwards), wait, {})", grid.cluster, arguments);
  if (!sizes.empty()) {
    blocks = text("F.grid_size(work.blocks, n{})", sizes.size());
    run = "if block < work.blocks:\n            " + run;
    sizes.emplace_back(grid.most_blocks <= most_steady ? grid.most_blocks : 0);
  }
  body_ += text("    work = L.{}\n    with T.grid({}, threads={}, cluster={}, resident={}) as block:\n        {}\n",
                work, blocks, grid.threads, grid.cluster, grid.resident, run);
  has_direction_ = true;
}

std::string KernelText::source(bool overlaps) const {
  std::vector<std::string> parameters;
  parameters.reserve(tensors.size());
  for (const Tensor* tensor : tensors)
    parameters.push_back(text("t{}: T.Dense[{}, 1]", parameters.size(), type_of(tensor->storage)));
  for (std::size_t i = 0; i < sizes.size(); ++i) parameters.push_back(text("n{}: F.Index", i));
  if (has_direction_) parameters.emplace_back("backwards: T.bool");
  std::string result = "import bitlathe as bl\n";
  for (const auto& [name, module] : modules) result += text("import bitlathe.kernels.graph.{} as {}\n", module, name);
  const std::string wait = has_direction_ ? text("    wait = F.{}\n\n", overlaps ? "go_on" : "wait") : "";
  return text("{}import bitlathe.lang as T\n\n\n@bl.kernel\ndef fused({}):\n{}{}{}", result, join(parameters, ", "),
              wait, body_, overlaps ? "        F.dependent_launch_wait()\n" : "");
}

}  // namespace bitlathe::graph
