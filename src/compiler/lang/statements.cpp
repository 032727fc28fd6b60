#include <algorithm>

#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

using Kind = Node::Kind;

constexpr std::string_view library_prefix = "bitlathe.kernels.";

Object mark_kernel(Elaborator& e, Arguments& arguments) {
  Function function = e.expect<Function>(arguments.next("function"), "a function");
  if (std::ranges::count(function.parameters(), Kind::rest, &Node::kind) > 0)
    throw e.error("a kernel's parameters each need a name and a type, so none can have a star");
  function.role = Function::Role::kernel;
  return boxed(std::move(function));
}

}  // namespace

void Elaborator::run_file(const std::shared_ptr<const SourceFile>& file, Scope& scope) {
  if (builtins_ == nullptr) add_python_builtins(*(builtins_ = &new_scope(Scope::Kind::module, "builtins")));
  scope.parent = builtins_;
  Scope* outer = std::exchange(scope_, &scope);
  const Location importer = std::exchange(builder.where, {file});
  const auto outer_file = std::exchange(file_, file);
  const bool spoke = std::exchange(speaks_for_caller_, false);
  if (execute(trees_.emplace_back(parse(file))) != Flow::next)
    throw error("this file leaves a function or loop that it is not in");
  builder.where = importer;
  file_ = outer_file;
  speaks_for_caller_ = spoke;
  scope_ = outer;
}

Object Elaborator::import(const std::string& path) {
  if (const auto found = modules_.find(path); found != modules_.end()) return found->second;
  Scope& module = new_scope(Scope::Kind::module, path);
  modules_[path] = {&module};
  if (path == "bitlathe") {
    add_builtin(module, "kernel", mark_kernel);
    module.names["lang"] = import("bitlathe.lang");
  } else if (path == "bitlathe.lang") {
    add_language(*this, module);
  } else if (path == "bitlathe.kernels.tiles.primitives") {
    add_tile_primitives(module);
  } else if (path == "math") {
    add_math(module);
  } else if (const auto source =
                 path.starts_with(library_prefix) ? library_source(path.substr(library_prefix.size())) : nullptr) {
    run_file(source, module);
  } else {
    throw error("there is no module '{}'", path);
  }
  return {&module};
}

Object Elaborator::define(const Node& node) {
  Function function{&node, file_, scope_->kind == Scope::Kind::class_ ? scope_->parent : scope_, {}, {}};
  for (const Node& parameter : function.parameters()) {
    const Node* root = &parameter[0];
    while (!root->children.empty()) root = &(*root)[0];
    const Object* named = root->kind == Kind::name ? find(root->text) : nullptr;
    const bool is_pythons =  // such as `Any`, or `tuple[int, int]`
        named != nullptr && (named->is<Builtin>() || (named->is<Import>() && named->get<Import>()->module == "typing"));
    function.annotations.push_back(is_pythons ? Object{} : evaluate(parameter[0]));
    function.defaults.push_back(parameter[1].present() ? std::optional(evaluate(parameter[1])) : std::nullopt);
  }
  Object result = boxed(std::move(function));
  for (std::size_t decorator = node.children.size(); decorator-- > 2;) {
    const Visit visit(*this, node[decorator]);
    result = call(evaluate(node[decorator]), {result});
  }
  return result;
}

// Passes the source's names on to the generated code and to the simulator's reports.
void Elaborator::name_after(const std::string& name, Object& value) {
  if (speaks_for_caller_ && value.is<Tensor>()) return;  // the caller will have a better name
  if (const auto* tensor = value.get<Tensor>(); tensor != nullptr && tensor->name.empty()) {
    Tensor named = *tensor;
    named.name = kernel.values[named.pointer.id].name = name;
    value = boxed(std::move(named));
  } else if (const auto* number_value = value.get<ir::Value>();
             number_value != nullptr && kernel.info(*number_value).name.empty()) {
    kernel.values[number_value->id].name = name;
  }
}

void Elaborator::set_attribute(const Object& object, const std::string& name, const Object& value) {
  Scope* instance = object.scope();
  if (instance == nullptr || instance->open_at_depth != builder.depth()) {
    throw error(
        "attributes can only be set in __init__, outside run-time loops and branches; keep what changes in T.local");
  }
  name_after(name, instance->names[name] = value);
}

void Elaborator::assign(const Node& target_node, const Object& value) {
  const Visit visit(*this, target_node);
  if (target_node.kind == Kind::name) {
    name_after(target_node.text, scope_->names[target_node.text] = value);
  } else if (target_node.kind == Kind::attribute) {
    set_attribute(evaluate(target_node[0]), target_node.text, value);
  } else if (target_node.kind == Kind::tuple) {
    const Objects items = items_of(value);
    if (items.size() != target_node.children.size())
      throw error("{} names cannot take {} values", target_node.children.size(), items.size());
    for (std::size_t i = 0; i < items.size(); ++i) assign(target_node[i], items[i]);
  } else {
    const Object place = target_node.kind == Kind::subscript ? evaluate_place(target_node) : Object{};
    if (!place.is<Place>())
      throw error("only a name or one element of a tensor can be assigned to; T.copy writes a whole tile");
    const ir::Value pointer = address(*place.get<Place>());
    builder.store(pointer, convert(value, builder.type(pointer).in(ir::Space::value)));
  }
}

void Elaborator::update(const Node& node) {
  const Object current = evaluate_place(node[0]);
  if (current.is<Tensor>()) {
    const Object result = binary(node.text, current, evaluate(node[1]));
    const auto holds_floats = [&](const Object& tile) {
      return is_float(builder.type(tile.get<Tensor>()->pointer).dtype);
    };
    if (holds_floats(result) && !holds_floats(current))
      throw error("this gives floats, but the tile holds {}; cast one of them", describe(attribute(current, "dtype")));
    call_library("operations", "copy", {result, current});
    return;
  }
  if (!current.is<Place>()) {
    assign(node[0], binary(node.text, current, evaluate(node[1])));
    return;
  }
  const ir::Value pointer = address(*current.get<Place>());
  const ir::Value old = builder.load(pointer);
  builder.store(pointer, convert(binary(node.text, {old}, evaluate(node[1])), builder.type(old)));
}

Elaborator::Flow Elaborator::execute(const Node& node) {
  const Visit visit(*this, node);
  if (stage_ == Stage::after_grid) throw error("nothing may follow the `with T.grid(...)` block");
  switch (node.kind) {
    case Kind::block:
      for (const Node& statement : node.children) {
        if (const Flow flow = execute(statement); flow != Flow::next) return flow;
      }
      break;
    case Kind::leave:
      if (node.text != "return") return node.text == "break" ? Flow::broke : Flow::continued;
      returned_ = evaluate(node[0]);
      return Flow::returned;
    case Kind::branch: return branch(node);
    case Kind::for_loop: return for_loop(node);
    case Kind::while_loop: while_loop(node); break;
    case Kind::assign: assign(node[0], evaluate(node[1])); break;
    case Kind::field:
      if (scope_->kind == Scope::Kind::class_) scope_->fields.push_back(&node);
      break;
    case Kind::update: update(node); break;
    case Kind::with: grid(node); break;
    case Kind::assertion: assertion(node); break;
    case Kind::function: scope_->names[node.text] = define(node); break;
    case Kind::class_:
      scope_ = &new_scope(Scope::Kind::class_, node.text, scope_);
      scope_->file = file_;
      execute(node[0]);
      scope_->parent->names[node.text] = {scope_};
      scope_ = scope_->parent;
      break;
    case Kind::import:
    case Kind::import_from: bind_import(node); break;
    default: evaluate(node);
  }
  return Flow::next;
}

}  // namespace bitlathe::lang
