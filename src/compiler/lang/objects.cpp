// What objects can do apart from arithmetic: attributes, subscripts and iteration.
#include <algorithm>

#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

constexpr int max_lanes = 256;
constexpr int max_rank = 8;

std::optional<Object> type_attribute(ir::Type type, const std::string& name) {
  if (name == "size") return whole(type.size());
  if (name == "lanes") return whole(type.lanes);
  if (name == "is_float") return Object{is_float(type.dtype)};
  if (name == "element") return Object{type.scalar()};
  if (name == "number") return whole(static_cast<int>(type.dtype));
  if (name == "short_name") return Object{std::string(short_name_of(type.dtype))};
  return std::nullopt;
}

std::optional<Object> tensor_attribute(const Elaborator& e, const Tensor& tensor, const std::string& name) {
  if (name == "shape") return e.tuple(tensor.shape);
  if (tensor.format && (name == "dtype" || name == "bytes"))
    return name == "dtype" ? Object{tensor.format} : Object{tensor.bytes};
  if (name == "strides" && !tensor.swizzle && !tensor.format) return e.tuple(tensor.strides);
  if (name == "dtype") return Object{e.builder.type(tensor.pointer).in(ir::Space::value)};
  return std::nullopt;
}

std::optional<Object> place_attribute(const Elaborator& e, const Place& place, const std::string& name) {
  if (name == "dtype" && place.tensor) return tensor_attribute(e, *place.tensor, name);
  if (name == "dtype") return Object{e.builder.type(place.pointer).in(ir::Space::value)};
  if (name == "tensor" && place.tensor) return Object{place.tensor};
  if (name == "index" && place.tensor) return e.tuple(place.index);
  return std::nullopt;
}

// The upper level is written in the lower.
std::optional<Object> language_member(Elaborator& e, const std::string& name) {
  if (std::optional<Object> format = find_format(name)) return format;
  if (name == "Weight") return e.attribute(e.import("bitlathe.kernels.tiles.weights"), name);
  for (const char* file :
       {"operations", "reductions", "math", "products", "dequantizing", "scans", "random", "blocks"}) {
    Scope* module = e.import(text("bitlathe.kernels.tiles.{}", file)).scope();
    const auto found = module->names.find(name);
    const Function* function = found != module->names.end() ? found->second.get<Function>() : nullptr;
    if (function != nullptr && function->outer == module && name[0] != '_') return found->second;
  }
  return std::nullopt;
}

std::optional<Object> member(Elaborator& e, Scope& scope, const std::string& name) {
  if (const auto found = scope.names.find(name); found != scope.names.end()) return found->second;
  if (scope.name == "bitlathe.lang") return language_member(e, name);
  if (scope.kind != Scope::Kind::instance || scope.parent == nullptr) return std::nullopt;
  std::optional<Object> inherited = member(e, *scope.parent, name);
  if (!inherited || !inherited->is<Function>()) return inherited;
  Function method = *inherited->get<Function>();
  method.self = Object{&scope};
  return boxed(std::move(method));
}

Object tensor_annotation(Elaborator& e, Annotation annotation, const Object& index) {
  const Objects parts = index.is<Tuple>() ? e.items_of(index) : Objects{};
  const bool is_any = parts.size() == 2 && parts[0] == Object{Annotation{Annotation::Kind::any}};
  const bool is_format = parts.size() == 2 && parts[0].is<Format>();
  if (parts.size() != 2 || (!is_any && !is_format && e.expect<ir::Type>(parts[0], "a dtype or T.any").lanes != 1)) {
    throw e.error("a tensor's type takes a dtype and a rank, as in T.Tensor[T.float16, 2]");
  }
  const std::int64_t rank = e.constant_integer(parts[1]);
  if (rank < 1 || rank > max_rank) throw e.error("a tensor has 1 to {} axes, not {}", max_rank, rank);
  annotation.rank = static_cast<int>(rank);
  if (!is_any) annotation.dtype = is_format ? DType::uint8 : parts[0].get<ir::Type>()->dtype;
  if (is_format) annotation.format = std::get<Shared<Format>>(parts[0].held);
  return {annotation};
}

}  // namespace

std::string Elaborator::describe(const Object& object) const {
  if (object.is_none()) return "None";
  if (const auto* truth_value = object.get<bool>()) return *truth_value ? "True" : "False";
  if (const auto* integer = object.get<std::int64_t>()) return std::to_string(*integer);
  if (const auto* real = object.get<double>()) return text("{:#}", *real);
  if (const auto* string = object.get<std::string>()) return text("'{}'", *string);
  if (const auto* value = object.get<ir::Value>()) return text("a run-time {}", builder.type(*value).to_string());
  if (const auto* type = object.get<ir::Type>()) return "T." + type->to_string();
  if (const auto* items = object.get<Tuple>()) {
    return text("({})", join(items->items, ", ", [&](const Object& item) { return describe(item); }));
  }
  if (const auto* tensor = object.get<Tensor>()) {
    const std::string_view kind = builder.type(tensor->pointer).space == ir::Space::global ? "tensor" : "tile";
    return tensor->name.empty() ? text("a {}", kind) : text("the {} {}", kind, tensor->name);
  }
  if (const auto* format = object.get<Format>())
    return format->name.starts_with("codebook") ? "a codebook" : "T." + format->name;
  if (object.is<Domain>()) return "T.parallel(...)";
  if (const auto* place = object.get<Place>()) {
    const ir::Type type = builder.type(place->pointer);
    const std::string_view where = type.space == ir::Space::global   ? "global memory"
                                   : type.space == ir::Space::shared ? "shared memory"
                                                                     : "registers";
    return text("an element of {} in {}", type.in(ir::Space::value).to_string(), where);
  }
  if (const auto* layout = object.get<Layout>()) return text("the layout {}", layout->to_string());
  if (const auto* function = object.get<Function>()) return text("the function {}", function->node->text);
  if (const auto* builtin = object.get<Builtin>()) return text("the function {}", builtin->name);
  if (const Scope* scope = object.scope()) return scope->name;
  return object.is<Range>() ? "a range" : "an annotation";
}

Object Elaborator::tuple(Objects items) const {
  Tuple result{std::move(items)};
  for (const Object& item : result.items) {
    const Tuple* inner = item.get<Tuple>();
    result.leaves += inner != nullptr ? inner->leaves : 1;
    result.depth = std::max(result.depth, inner != nullptr ? inner->depth + 1 : 1);
  }
  if (result.leaves > Tuple::max_leaves || result.depth > max_nesting) {
    throw error("a tuple may hold {} items in all, nested {} deep", Tuple::max_leaves, max_nesting);
  }
  return boxed(std::move(result));
}

Object Elaborator::integers(const Shape& numbers) const {
  Objects items;
  for (const std::int64_t number : numbers) items.push_back(whole(number));
  return tuple(std::move(items));
}

std::int64_t Elaborator::constant_integer(const Object& object) const {
  if (const auto* truth_value = object.get<bool>()) return *truth_value ? 1 : 0;
  return expect<std::int64_t>(object, "a whole number that is known while compiling");
}

Scope& Elaborator::new_scope(Scope::Kind kind, std::string name, Scope* parent) {
  return scopes_.emplace_back(Scope{kind, std::move(name), parent});
}

Objects Elaborator::items_of(const Object& iterable) {
  Objects items;
  if (const auto* range = iterable.get<Range>()) {
    const std::int64_t end = constant_integer(range->end);
    for (std::int64_t i = constant_integer(range->begin); range->step > 0 ? i < end : i > end;) {
      if (std::ssize(items) == Tuple::max_leaves) throw error("at most {} steps can be unrolled", Tuple::max_leaves);
      items.push_back(whole(i));
      if (__builtin_add_overflow(i, range->step, &i)) break;
    }
  } else if (const auto* vector = iterable.get<ir::Value>()) {
    for (int lane = 0; lane < builder.type(*vector).lanes; ++lane) items.push_back({builder.extract(*vector, lane)});
  } else {
    items = expect<Tuple>(iterable, "a tuple, a range or a vector").items;
  }
  steps_ += std::ssize(items);
  return items;
}

Object Elaborator::attribute(const Object& object, const std::string& name) {
  std::optional<Object> result;
  if (Scope* scope = object.scope()) {
    result = member(*this, *scope, name);
  } else if (const auto* type = object.get<ir::Type>()) {
    result = type_attribute(*type, name);
  } else if (const auto* tensor = object.get<Tensor>()) {
    result = tensor_attribute(*this, *tensor, name);
  } else if (const auto* place = object.get<Place>()) {
    result = place_attribute(*this, *place, name);
  } else if (const auto* format = object.get<Format>()) {
    result = format_attribute(*this, *format, name);
  } else if (object.is<Layout>()) {
    result = layout_attribute(*this, std::get<Shared<Layout>>(object.held), name);
  } else if (object.is<ir::Value>() && name == "dtype") {
    result = Object{type_of(object).scalar()};
  }
  if (!result) {
    const bool is_ours = object.scope() == nullptr || object.scope()->name == "bitlathe.lang";
    throw error("{} has no attribute '{}'{}", describe(object), name, is_ours ? advice_for(name) : "");
  }
  return usable(name, *result);
}

std::optional<Object> Elaborator::call_special(const Object& object, const std::string& name, Objects positional) {
  const Scope* instance = object.scope();
  if (instance == nullptr || instance->kind != Scope::Kind::instance || instance->parent == nullptr ||
      !instance->parent->names.contains(name))
    return std::nullopt;
  return call(attribute(object, name), std::move(positional));
}

Object Elaborator::subscript(const Object& object, const Object& index) {
  if (std::optional<Object> item = call_special(object, "__getitem__", {index})) return *item;
  if (const auto* type = object.get<ir::Type>(); type != nullptr && type->lanes == 1) {
    const std::int64_t lanes = constant_integer(index);
    const bool whole_chunks = target->family == Family::cuda && lanes > 0 && lanes % 4 == 0 && type->size() == 4;
    if ((!is_power_of_two(lanes) && !whole_chunks) || lanes > max_lanes) {
      throw error(
          "a vector's length is a power of two up to {} (or on CUDA, for 32-bit lanes, a multiple of 4), not {}",
          max_lanes, lanes);
    }
    if ((target->family == Family::opencl || target->family == Family::sycl) && lanes > 16)
      throw error("a vector on {} has up to 16 lanes, not {}", target->name, lanes);
    return {ir::Type{type->dtype, static_cast<int>(lanes)}};
  }
  if (const auto* annotation = object.get<Annotation>();
      annotation != nullptr && annotation->kind >= Annotation::Kind::tensor) {
    return tensor_annotation(*this, *annotation, index);
  }
  if (!object.is<Tuple>() && !object.is<ir::Value>()) throw error("{} cannot be indexed", describe(object));
  const auto* items = object.get<Tuple>();
  const std::int64_t count = items != nullptr ? std::ssize(items->items) : type_of(object).lanes;
  const auto item = [&](std::int64_t position) {
    return items != nullptr ? items->items[position]
                            : Object{builder.extract(*object.get<ir::Value>(), static_cast<int>(position))};
  };
  if (index.is<ir::Value>() && count > 0) {  // registers have no addresses, so this is a chain of selects
    if (target->simulated && in_grid()) {
      builder.emit({.code = ir::OpCode::check_index,
                    .operands = {value_of(index), value_of(whole(count))},
                    .text = "the items"});
    }
    Object result = item(0);
    for (std::int64_t position = 1; position < count; ++position) {
      result = choose(binary("==", index, whole(position)), [&] { return item(position); }, [&] { return result; });
    }
    return result;
  }
  const std::int64_t position = constant_integer(index);
  if (position < -count || position >= count) throw error("the index {} lies outside {} items", position, count);
  return item(position < 0 ? position + count : position);
}

}  // namespace bitlathe::lang
