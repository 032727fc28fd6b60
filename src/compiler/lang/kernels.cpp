// A kernel's frame: its parameters, the checks made at launch, and the grid.
#include <algorithm>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

using ir::OpCode;

Object object_of(const Constant& constant) {
  if (const auto* dtype = std::get_if<DType>(&constant)) return {ir::Type{*dtype}};
  return std::visit(
      []<typename T>(const T& value) {
        if constexpr (std::is_same_v<T, DType>)
          return Object{};
        else
          return Object{value};
      },
      constant);
}

std::optional<Object> take(Constants& constants, const std::string& name) {
  const auto entry = constants.extract(name);
  return entry ? std::optional(object_of(entry.mapped())) : std::nullopt;
}

bool is_plain(const Declaration& declared) {
  if (const auto* type = declared.annotation.get<ir::Type>()) return type->lanes == 1;
  return declared.is_constant() ||
         (declared.annotation.is<Annotation>() && declared.annotation.get<Annotation>()->rank > 0);
}

Scope* struct_in(const Object& annotation) {
  Scope* type = annotation.scope();
  return type != nullptr && type->kind == Scope::Kind::class_ && !type->fields.empty() ? type : nullptr;
}

Object constant_argument(Elaborator& e, const std::string& name, const std::optional<Object>& otherwise,
                         Constants& unused) {
  if (std::optional<Object> given = take(unused, name)) return *given;
  Scope& record = e.new_scope(Scope::Kind::instance, name);
  for (auto next = unused.lower_bound(name + "."); next != unused.end() && next->first.starts_with(name + ".");) {
    record.names[next->first.substr(name.size() + 1)] = object_of(next->second);
    next = unused.erase(next);
  }
  if (!record.names.empty()) return {&record};
  if (otherwise) return *otherwise;
  throw e.error("the constant '{}' has no default, so it must be given a value", name);
}

Object tensor_argument(Elaborator& e, ir::Parameter& parameter, const Annotation& annotation, Constants& unused) {
  const std::string& name = parameter.name;
  if (const auto given = unused.find(name); given != unused.end() && given->second == Constant{}) {
    unused.erase(given);
    parameter.kind = ir::Parameter::Kind::absent;
    return {};
  }
  const std::optional<Object> dtype =
      annotation.dtype ? Object{ir::Type{*annotation.dtype}} : take(unused, name + ".dtype");
  if (!dtype) throw e.error("'{}' takes any dtype, so the constant {}.dtype must say which", name, name);
  const bool dense = annotation.kind == Annotation::Kind::dense_tensor;
  parameter.kind = dense ? ir::Parameter::Kind::dense_tensor : ir::Parameter::Kind::tensor;
  parameter.dtype = e.expect<ir::Type>(*dtype, "a dtype").dtype;
  parameter.rank = annotation.rank;
  Tensor tensor{name, e.builder.fresh({parameter.dtype, 1, ir::Space::global}, name), {}, {}};
  parameter.values = {tensor.pointer};
  for (const auto& [word, numbers] : {std::pair("extent", &tensor.shape), {"stride", &tensor.strides}}) {
    for (int axis = 0; axis < annotation.rank; ++axis) {
      parameter.values.push_back(e.builder.fresh({DType::int64}, text("{}_{}{}", name, word, axis)));
      numbers->push_back({parameter.values.back()});
    }
  }
  if (dense) tensor.strides.back() = whole(1);
  const Object aligned = take(unused, name + ".aligned").value_or(Object{true});
  parameter.aligned = e.expect<bool>(aligned, "True or False") && e.target->family != Family::cpu;
  return annotation.format ? e.unpacked(boxed(std::move(tensor)), annotation.format) : boxed(std::move(tensor));
}

}  // namespace

void Elaborator::grid(const Node& node) {
  const Scope* shape = evaluate(node[1]).scope();
  if (shape == nullptr || shape->name != "T.grid") throw error("the only `with` in a kernel is `with T.grid(...)`");
  if (in_grid() || builder.depth() != 1) throw error("a kernel has one grid, outside any run-time loop or branch");
  kernel.threads = static_cast<int>(constant_integer(shape->names.at("threads")));
  kernel.cluster = static_cast<int>(constant_integer(shape->names.at("cluster")));
  kernel.resident = static_cast<int>(constant_integer(shape->names.at("resident")));
  kernel.may_specialize = shape->names.at("specialize") == Object{true};
  const Objects extents = items_of(shape->names.at("extents"));
  for (std::size_t axis = 0; axis < 3; ++axis) {
    kernel.setup.yields.push_back(coerce(axis < extents.size() ? extents[axis] : whole(1), {DType::int64}));
  }
  // Threads work out for themselves whatever they need of what the host computed.
  for (const ir::Op& op : kernel.setup.ops) {
    if (op.code == OpCode::assertion) continue;
    if (!kernel.is_pure(op)) throw compile_error(op.where, "this can only run inside `with T.grid(...)`");
    kernel.body.ops.push_back(op);
  }
  stage_ = Stage::in_grid;
  builder.extend(kernel.body, [&] {
    if (portion == Portion::launch) return;
    Objects block;
    for (std::int64_t axis = 0; axis < std::ssize(extents); ++axis) {
      block.push_back({builder.emit({.code = OpCode::block_index, .number = axis}, {DType::int32})});
      if (extents[axis] != whole(1)) strides[*block.back().get<ir::Value>()] = 1;
    }
    if (node[0].present())
      assign(node[0], block.size() == 1 && node[0].kind != Node::Kind::tuple ? block[0] : tuple(block));
    if (const Flow flow = execute_body({&node[2]}); flow == Flow::broke || flow == Flow::continued)
      throw error("this block has 'break' or 'continue' outside a loop");
  });
  stage_ = Stage::after_grid;
}

std::vector<Declaration> Elaborator::declarations_of(const Function& function, std::size_t position) {
  const Node& parameter = function.parameters()[position];
  const Object& annotation = function.annotations[position];
  if (is_plain({parameter.text, annotation})) return {{parameter.text, annotation}};
  Scope* type = struct_in(annotation);
  if (type == nullptr) {
    throw compile_error(
        {function.file, parameter.offset},
        text("a kernel's parameter is a T.Tensor[dtype, rank], a T.Dense[dtype, rank], a number type, a "
             "T.const, a T.Weight or a class with such fields, but '{}' is marked {}",
             parameter.text, describe(annotation)));
  }
  Scope* const outer_scope = std::exchange(scope_, type->parent);
  const std::shared_ptr<const SourceFile> outer_file = std::exchange(file_, type->file);
  std::vector<Declaration> fields;
  for (const Node* field : type->fields) {
    const Visit visit(*this, *field);
    const Declaration declared{text("{}.{}", parameter.text, field->text), evaluate((*field)[0])};
    if (!is_plain(declared))
      throw error("a field is a tensor, a number or a T.const, but '{}' is marked {}", field->text,
                  describe(declared.annotation));
    if (declared.is_constant() && type->names.contains(field->text))
      throw error("'{}' is a field and a T.const, so it can have no default", field->text);
    if (std::ranges::count(fields, declared.name, &Declaration::name) > 0)
      throw error("{} has the field '{}' twice", type->name, field->text);
    fields.push_back(declared);
  }
  scope_ = outer_scope;
  file_ = outer_file;
  return fields;
}

Object Elaborator::launch_argument(const Declaration& declared, Constants& unused) {
  ir::Parameter& parameter = kernel.parameters.emplace_back(ir::Parameter{declared.name});
  if (const auto* tensor = declared.annotation.get<Annotation>())
    return tensor_argument(*this, parameter, *tensor, unused);
  if (std::optional<Object> fixed = take(unused, declared.name + ".fixed")) {
    parameter.kind = ir::Parameter::Kind::absent;
    return *fixed;
  }
  parameter.dtype = declared.annotation.get<ir::Type>()->dtype;
  parameter.values = {builder.fresh({parameter.dtype}, declared.name)};
  return {parameter.values[0]};
}

Object Elaborator::argument_for(const Function& function, std::size_t position, Constants& unused) {
  const Node& node = function.parameters()[position];
  const Visit visit(*this, node);
  const std::vector<Declaration> declarations = declarations_of(function, position);
  const auto argument = [&](const Declaration& declared, const std::optional<Object>& otherwise) {
    return declared.is_constant() ? constant_argument(*this, declared.name, otherwise, unused)
                                  : launch_argument(declared, unused);
  };
  Scope* type = struct_in(function.annotations[position]);
  if (type == nullptr) return argument(declarations[0], function.defaults[position]);
  Scope& instance = new_scope(Scope::Kind::instance, "a " + type->name, type);
  for (const Declaration& field : declarations)
    instance.names[field.name.substr(node.text.size() + 1)] = argument(field, std::nullopt);
  instance.open_at_depth = builder.depth();
  call_special({&instance}, "__post_init__");
  instance.open_at_depth = -1;
  return {&instance};
}

std::vector<std::string> Elaborator::find_kernels(const Program& program, Scope& scope) {
  run_program(program, scope);
  std::vector<std::string> kernels;
  for (const auto& [known, object] : scope.names) {
    if (object.is<Function>() && object.get<Function>()->role == Function::Role::kernel) kernels.push_back(known);
  }
  if (kernels.empty()) throw value_error("{} has no function marked @bl.kernel", program.back()->name);
  return kernels;
}

const Function& Elaborator::find_kernel(const Program& program, std::string_view name) {
  Scope& scope = new_scope(Scope::Kind::module, "the program");
  if (portion == Portion::formula) {
    run_program(program, scope);
    return *scope.names.at(std::string(name)).get<Function>();
  }
  const std::vector<std::string> kernels = find_kernels(program, scope);
  const std::string& file = program.back()->name;
  if (name.empty() && kernels.size() > 1)
    throw value_error("{} has several kernels ({}); say which", file, join(kernels, ", "));
  const auto found = name.empty() ? kernels.begin() : std::ranges::find(kernels, name);
  if (found == kernels.end()) throw value_error("{} has no kernel '{}'; it has {}", file, name, join(kernels, ", "));
  return *scope.names[*found].get<Function>();
}

void Elaborator::compile(const Function& function, const Constants& constants) {
  kernel.name = function.node->text;
  kernel.warp_size = target->warp_size;
  builder.where = {function.file, function.node->offset};
  Constants unused = constants;
  Objects values;
  builder.extend(kernel.setup, [&] {
    while (values.size() < function.parameters().size())
      values.push_back(argument_for(function, values.size(), unused));
  });
  if (!unused.empty()) throw value_error("the kernel {} has no constant '{}'", kernel.name, unused.begin()->first);
  builder.extend(kernel.setup, [&] {
    const Object result = run(function, values);
    if (portion != Portion::formula) return;
    for (const Object& extent : {result, whole(1), whole(1)})
      kernel.setup.yields.push_back(convert(extent, {DType::int64}));
  });
  if (portion != Portion::formula && stage_ != Stage::after_grid)
    throw error("this kernel never reaches a `with T.grid(...)` block");
}

ir::Kernel elaborate(const Program& program, std::string_view name, const Constants& constants, const Target& target,
                     Portion portion) {
  ir::Kernel kernel;
  Elaborator elaborator(kernel, target);
  elaborator.portion = portion;
  elaborator.compile(elaborator.find_kernel(program, name), constants);
  return kernel;
}

}  // namespace bitlathe::lang
