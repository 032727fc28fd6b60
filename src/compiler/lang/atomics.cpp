// Atomic operations.
#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

using ir::OpCode;

ir::Value address_of(Elaborator& e, const Object& place) {
  const ir::Value pointer = e.address(e.expect<Place>(place, "an element of a tensor"));
  const ir::Type type = e.builder.type(pointer);
  if (type.space > ir::Space::shared || type.lanes > 1 || type.size() < 2)
    throw e.error("an atomic operation needs a number of 16, 32 or 64 bits in global or shared memory, not {}",
                  e.describe(place));
  return pointer;
}

void add_update(Scope& scope, const std::string& name, OpCode code) {
  const auto run = [name, code](Elaborator& e, Arguments& arguments) {
    const Object place = arguments.next("place");
    const Object value = arguments.next("value");
    if (value.is<Tensor>())
      return e.call_library("operations", "_update", {place, value, e.attribute(e.import("bitlathe.lang"), name)});
    const ir::Value pointer = address_of(e, place);
    const ir::Type type = e.builder.type(pointer).scalar();
    if (type.size() == 2 || code == OpCode::select)
      return e.call_library("blocks", "_by_swaps", {place, value, {name}});
    const ir::Op op{
        .code = OpCode::atomic, .operands = {pointer, e.convert(value, type)}, .number = static_cast<int>(code)};
    return Object{e.builder.emit(op, type)};
  };
  add_builtin(scope, name, run, true);
}

// The targets see only unsigned integers.
Object compare_and_swap(Elaborator& e, Arguments& arguments) {
  const ir::Value pointer = address_of(e, arguments.next("place"));
  const ir::Type place = e.builder.type(pointer);
  const ir::Type word{place.size() == 2 ? DType::uint16 : place.size() == 4 ? DType::uint32 : DType::uint64};
  const auto bits_of = [&](std::string_view name) {
    return e.builder.bitcast(e.convert(arguments.next(name), place.scalar()), word);
  };
  const ir::Value expected = bits_of("expected");
  const ir::Op op{.code = OpCode::atomic,
                  .operands = {e.builder.bitcast(pointer, word.in(place.space)), bits_of("value"), expected},
                  .number = static_cast<int>(OpCode::equal)};
  return {e.builder.bitcast(e.builder.emit(op, word), place.scalar())};
}

}  // namespace

void add_atomics(Scope& scope) {
  add_update(scope, "atomic_add", OpCode::add);
  add_update(scope, "atomic_min", OpCode::minimum);
  add_update(scope, "atomic_max", OpCode::maximum);
  add_update(scope, "atomic_exchange", OpCode::select);
  add_builtin(scope, "atomic_cas", compare_and_swap, true);
}

}  // namespace bitlathe::lang
