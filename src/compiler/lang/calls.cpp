// Calls. Every function is expanded where it is called.
#include <algorithm>

#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

bool wants_place(const Object& callee, std::size_t position, const Node& argument) {
  if (const auto* builtin = callee.get<Builtin>()) return builtin->takes_place && position == 0;
  const auto* function = callee.get<Function>();
  if (function == nullptr) return false;
  const std::vector<Node>& parameters = function->parameters();
  position += function->self ? 1 : 0;
  if (argument.kind == Node::Kind::keyword) {
    position = std::ranges::find(parameters, argument.text, &Node::text) - parameters.begin();
  } else {
    position = std::min<std::size_t>(position,
                                     std::ranges::find(parameters, Node::Kind::rest, &Node::kind) - parameters.begin());
  }
  return position < parameters.size() && function->annotations[position] == Object{Annotation{Annotation::Kind::place}};
}

// T.float32(x) casts; T.float32[4](x) also takes a tuple of lanes.
Object construct(Elaborator& e, ir::Type type, const Object& value) {
  if (value.is<Tensor>()) return e.call_library("operations", "cast", {value, {type}});
  if (!value.is<Tuple>()) return {e.convert(value, type)};
  std::vector<ir::Value> lanes;
  for (const Object& part : e.items_of(value)) {
    for (const Object& lane : part.is<ir::Value>() ? e.items_of(part) : Objects{part}) {
      lanes.push_back(e.convert(lane, type.scalar()));
    }
  }
  if (std::ssize(lanes) != type.lanes)
    throw e.error("{} cannot be made from {} numbers", type.to_string(), lanes.size());
  return {e.builder.vector(lanes)};
}

Object instantiate(Elaborator& e, Scope& type, Arguments& arguments) {
  Scope& instance = e.new_scope(Scope::Kind::instance, "a " + type.name, &type);
  instance.open_at_depth = e.builder.depth();
  if (type.names.contains("__init__")) e.call(e.attribute({&instance}, "__init__"), arguments);
  instance.open_at_depth = -1;
  return {&instance};
}

}  // namespace

std::optional<Object> Arguments::optional(std::string_view name) {
  if (taken_ < positional.size()) return positional[taken_++];
  const auto found = std::ranges::find(keywords, name, &decltype(keywords)::value_type::first);
  if (found == keywords.end()) return std::nullopt;
  Object value = found->second;
  keywords.erase(found);
  return value;
}

Object Arguments::next(std::string_view name) {
  if (std::optional<Object> value = optional(name)) return *value;
  throw elaborator_->error("{} needs the argument '{}'", callee_, name);
}

Objects Arguments::rest() {
  const auto first = static_cast<std::ptrdiff_t>(std::exchange(taken_, positional.size()));
  return {positional.begin() + first, positional.end()};
}

void Arguments::finish() const {
  if (taken_ < positional.size())
    throw elaborator_->error("{} takes {} arguments, not {}", callee_, taken_, positional.size());
  if (!keywords.empty())
    throw elaborator_->error("{} has no further argument '{}'{}", callee_, keywords[0].first,
                             advice_for(keywords[0].first));
}

Object Elaborator::call(const Node& node) {
  const Object callee = evaluate(node[0]);
  Arguments arguments(*this, describe(callee));
  for (const Node& argument : std::span(node.children).subspan(1)) {
    if (argument.kind == Node::Kind::starred) {
      const Visit visit(*this, argument);
      std::ranges::copy(items_of(evaluate(argument[0])), std::back_inserter(arguments.positional));
      continue;
    }
    const std::size_t position = arguments.positional.size();
    const bool named = argument.kind == Node::Kind::keyword;
    const Node& expression = named ? argument[0] : argument;
    Object value = wants_place(callee, position, argument) ? evaluate_place(expression) : evaluate(expression);
    if (named) {
      arguments.keywords.emplace_back(argument.text, std::move(value));
    } else {
      arguments.positional.push_back(std::move(value));
    }
  }
  return call(callee, arguments);
}

Object Elaborator::call(const Object& callee, Arguments& arguments) {
  Object result;
  if (const auto* function = callee.get<Function>()) {
    if (function->role == Function::Role::kernel)
      throw error("{} is a kernel, which only the host can launch", function->node->text);
    const Objects values = bind(*function, arguments);
    result =
        function->role == Function::Role::instruction ? call_instruction(*function, values) : run(*function, values);
  } else if (const auto* builtin = callee.get<Builtin>()) {
    try {
      result = builtin->run(*this, arguments);
    } catch (const Error& failure) {  // the layout algebra knows nothing of source lines
      throw failure.kind() == ErrorKind::compile ? failure : error("{}", failure.what());
    }
  } else if (const auto* type = callee.get<ir::Type>()) {
    result = construct(*this, *type, arguments.next("value"));
  } else if (const auto* layout = callee.get<Layout>()) {
    Objects index;
    for (const Layout::Axis& axis : layout->inputs()) index.push_back(arguments.next(axis.name));
    const Objects position = apply(*layout, index);
    result = position.size() == 1 ? position[0] : tuple(position);
  } else if (callee.scope() != nullptr && callee.scope()->kind == Scope::Kind::class_) {
    result = instantiate(*this, *callee.scope(), arguments);
  } else {
    throw error("{} cannot be called", describe(callee));
  }
  arguments.finish();
  return result;
}

Object Elaborator::call(const Object& callee, Objects positional) {
  Arguments arguments(*this, describe(callee));
  arguments.positional = std::move(positional);
  return call(callee, arguments);
}

Object Elaborator::call_library(const std::string& module, const std::string& name, Objects positional) {
  return call(attribute(import("bitlathe.kernels.tiles." + module), name), std::move(positional));
}

Objects Elaborator::bind(const Function& function, Arguments& arguments) {
  Objects values;
  if (function.self && (function.parameters().empty() || function.parameters()[0].kind == Node::Kind::rest))
    throw error("the method {} lacks 'self'", function.node->text);
  if (function.self) values.push_back(*function.self);
  while (values.size() < function.parameters().size()) {
    if (function.parameters()[values.size()].kind == Node::Kind::rest) {
      values.push_back(tuple(arguments.rest()));
      continue;
    }
    const std::string& name = function.parameters()[values.size()].text;
    const std::optional<Object>& otherwise = function.defaults[values.size()];
    values.push_back(otherwise ? arguments.optional(name).value_or(*otherwise) : arguments.next(name));
  }
  arguments.finish();
  return values;
}

Object Elaborator::run(const Function& function, const Objects& values) {
  constexpr std::size_t longest_trace = 2000;
  Scope* outer = std::exchange(scope_, &new_scope(Scope::Kind::call, function.node->text, function.outer));
  const std::string& file = function.file->name;
  const bool spoke =
      std::exchange(speaks_for_caller_, file.starts_with(speaks_for_caller_ ? "kernels/" : "kernels/tiles/"));
  const bool is_traced = function.role != Function::Role::kernel && !speaks_for_caller_;
  const auto outer_file = std::exchange(file_, function.file);
  const Location caller = builder.where;
  if (!speaks_for_caller_) builder.where = {function.file, function.node->offset};
  for (std::size_t i = 0; i < values.size(); ++i) scope_->names[function.parameters()[i].text] = values[i];
  Object result;
  try {
    const Flow flow = execute_body({&(*function.node)[1]});
    if (flow == Flow::broke || flow == Flow::continued)
      throw error("this function has 'break' or 'continue' outside a loop");
    if (flow == Flow::returned) result = returned_;
  } catch (const Error& failure) {
    if (!is_traced || std::string_view(failure.what()).size() > longest_trace) throw;
    throw Error(failure.kind(), text("{}\n{}", failure.what(), caller.annotate("called from here")));
  }
  builder.where = caller;
  file_ = outer_file;
  speaks_for_caller_ = spoke;
  scope_ = outer;
  return result;
}

}  // namespace bitlathe::lang
