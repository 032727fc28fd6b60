// What a name in a kernel can stand for.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "base/layout/layout.hpp"
#include "base/types/format.hpp"
#include "compiler/ir/ir.hpp"
#include "compiler/lang/syntax.hpp"

namespace bitlathe::lang {

class Arguments;
class Elaborator;
struct Builtin;
struct Domain;
struct Function;
struct Place;
struct Range;
struct Scope;
struct Tensor;
struct Tuple;

template <typename T>
using Shared = std::shared_ptr<const T>;

template <typename T, typename... Others>
constexpr bool is_one_of = (std::is_same_v<T, Others> || ...);
template <typename T>
constexpr bool is_shared = is_one_of<T, Tuple, Range, Domain, Tensor, Place, Layout, Format, Function, Builtin>;

// T.const, T.place, T.any, T.Tensor[...] and T.Dense[...].
struct Annotation {
  enum class Kind : std::uint8_t { constant, place, any, tensor, dense_tensor };
  Kind kind;
  std::optional<DType> dtype = {};
  int rank = -1;
  Shared<Format> format = {};  // of the codes that a tensor of uint8 holds
  bool operator==(const Annotation&) const = default;
};

// Held by a name that may not be used.
struct Unavailable {
  std::string reason;
  bool operator==(const Unavailable&) const = default;
};

// Held by a name that stands for one of the user's modules, or for a name in it. Only a use runs the module.
struct Import {
  std::string module;
  std::string name = {};
  bool operator==(const Import&) const = default;
};

struct Object {
  // An ir::Value is a number or vector that is known only at run time. All the rest is known while compiling.
  std::variant<std::monostate, bool, std::int64_t, double, std::string, ir::Value, ir::Type, Annotation, Unavailable,
               Scope*, Shared<Tuple>, Shared<Range>, Shared<Domain>, Shared<Tensor>, Shared<Place>, Shared<Layout>,
               Shared<Format>, Shared<Function>, Shared<Builtin>, Import>
      held;

  template <typename T>
  [[nodiscard]] const T* get() const {
    if constexpr (is_shared<T>) {
      const auto* shared = std::get_if<Shared<T>>(&held);
      return shared != nullptr ? shared->get() : nullptr;
    } else {
      return std::get_if<T>(&held);
    }
  }
  template <typename T>
  [[nodiscard]] bool is() const {
    return get<T>() != nullptr;
  }
  [[nodiscard]] bool is_none() const { return held.index() == 0; }
  [[nodiscard]] bool is_constant_number() const { return is<bool>() || is<std::int64_t>() || is<double>(); }
  [[nodiscard]] bool is_number() const { return is_constant_number() || is<ir::Value>(); }
  [[nodiscard]] Scope* scope() const { return is<Scope*>() ? *get<Scope*>() : nullptr; }

  bool operator==(const Object&) const = default;  // of shared things: whether they are the very same
};

using Objects = std::vector<Object>;

template <typename T>
Object boxed(T thing) {
  return {std::make_shared<const T>(std::move(thing))};
}
inline Object whole(std::int64_t number) { return {number}; }

struct Tuple {
  static constexpr std::int64_t max_leaves = 1 << 16;

  Objects items;
  std::int64_t leaves = 1;  // counted through nested tuples
  int depth = 1;
};

struct Range {
  Object begin;
  Object end;
  std::int64_t step = 1;
  int stages = 1;
  ir::Unrolling unrolling = ir::Unrolling::open;
  std::optional<std::pair<Object, Object>> first_and_step =
      {};  // if the step is a run-time value, the rest counts turns
};

// What T.parallel runs over.
struct Domain {
  Shape shape;
  bool is_flat = false;  // its one index comes as a number, not in a tuple
};

struct Tensor {
  std::string name;
  ir::Value pointer;
  Objects shape;
  Objects strides;              // in elements
  Shared<Layout> swizzle = {};  // (row, column) -> offset, in place of the last two strides

  Shared<Tensor> whole = {};  // if this is `whole[position]`
  Objects position = {};
  Shared<Tensor> bytes = {};  // if this is the codes that those hold
  Shared<Format> format = {};
};

// An element's address. An instruction's operand has no tensor.
struct Place {
  ir::Value pointer;
  Shared<Tensor> tensor = {};
  Objects index = {};
};

// The names of a module, a call, a class or an instance.
struct Scope {
  enum class Kind : std::uint8_t { module, call, class_, instance };

  Kind kind;
  std::string name;
  Scope* parent = nullptr;  // where else to look; for an instance, its class
  std::map<std::string, Object, std::less<>> names = {};
  int open_at_depth = -1;  // an instance takes attributes while __init__ runs, outside run-time loops and branches

  // A class's annotated names. They are evaluated only if it is a kernel's parameter, as others may be any Python.
  std::vector<const Node*> fields = {};
  std::shared_ptr<const SourceFile> file = {};
};

struct Function {
  enum class Role : std::uint8_t { plain, kernel, instruction };

  const Node* node;
  std::shared_ptr<const SourceFile> file;
  Scope* outer;
  std::vector<std::optional<Object>> defaults;
  Objects annotations;
  std::optional<Object> self = {};
  Role role = Role::plain;
  bool whole_warp = false;
  ir::Effect effect = ir::Effect::none;

  [[nodiscard]] const std::vector<Node>& parameters() const { return (*node)[0].children; }
};

struct Builtin {
  std::string name;
  std::function<Object(Elaborator&, Arguments&)> run;
  bool takes_place = false;  // as its first argument
};

}  // namespace bitlathe::lang
