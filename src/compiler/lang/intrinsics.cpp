// The module `bitlathe.lang`, which kernels call T.
#include <algorithm>
#include <array>
#include <limits>

#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

using ir::OpCode;

constexpr std::int64_t max_threads = 1024;
constexpr std::int64_t max_cluster = 8;

ir::Type next_type(Elaborator& e, Arguments& arguments) {
  return e.expect<ir::Type>(arguments.next("dtype"), "a type such as T.float32");
}
Place next_place(Elaborator& e, Arguments& arguments) {
  const Object place = arguments.next("place");
  if (place.is<Tensor>())
    throw e.error("expected an element of a tensor, not {}; T.read and T.copy move whole tiles", e.describe(place));
  return e.expect<Place>(place, "an element of a tensor");
}

void need_grid(const Elaborator& e) {
  if (!e.in_grid()) throw e.error("this can only run inside `with T.grid(...)`");
}

void need_warps(const Elaborator& e) {
  need_grid(e);
  if (!e.target->has("warps")) throw e.error("{} has no warps or clusters", e.target->name);
}

Object grid(Elaborator& e, Arguments& arguments) {
  const Objects extents = arguments.rest();
  const std::int64_t threads = e.constant_integer(arguments.optional("threads").value_or(whole(1)));
  const std::int64_t cluster = e.constant_integer(arguments.optional("cluster").value_or(whole(1)));
  const std::int64_t resident = e.constant_integer(arguments.optional("resident").value_or(whole(0)));
  const Object specialize = arguments.optional("specialize").value_or(Object{true});
  if (resident < 0 || resident > 32) throw e.error("a multiprocessor holds up to 32 blocks, not {}", resident);
  if (extents.empty() || extents.size() > 3) throw e.error("a grid has 1 to 3 axes, not {}", extents.size());
  if (threads < 1 || threads > max_threads) throw e.error("a block has 1 to {} threads, not {}", max_threads, threads);
  const std::int64_t largest = e.target->has("sm_90") ? max_cluster : 1;
  if (cluster < 1 || cluster > largest)
    throw e.error("a cluster on {} has 1 to {} blocks, not {}", e.target->name, largest, cluster);
  Scope& shape = e.new_scope(Scope::Kind::instance, "T.grid");
  shape.names = {{"extents", e.tuple(extents)},
                 {"threads", whole(e.target->family == Family::cpu ? 1 : threads)},
                 {"cluster", whole(cluster)},
                 {"resident", whole(resident)},
                 {"specialize", {e.expect<bool>(specialize, "True or False")}}};
  return {&shape};
}

Object tile(Elaborator& e, Arguments& arguments, ir::Space space) {
  const Object shape = arguments.next("shape");
  const Object dtype = arguments.next("dtype");
  const Object swizzled = arguments.optional("swizzled").value_or(Object{});
  if (dtype.is<Format>() && space == ir::Space::shared)
    return e.call_library("formats", "shared_codes", {shape, dtype, swizzled});
  return e.allocate(space, shape, e.expect<ir::Type>(dtype, "a type such as T.float32"),
                    swizzled.is_none() ? std::nullopt : std::optional(e.expect<bool>(swizzled, "True or False")));
}

// A tile that starts at an element of another.
Object view(Elaborator& e, Arguments& arguments) {
  const ir::Value start = e.address(next_place(e, arguments));
  Tensor tensor = e.row_major(arguments.next("shape"));
  const ir::Type type = next_type(e, arguments).in(e.builder.type(start).space);
  if (type.space == ir::Space::fragment) throw e.error("a tile in registers has no addresses");
  tensor.pointer = e.builder.bitcast(start, type);
  if (e.kernel.is_tile(tensor.pointer) || type.space == ir::Space::global)  // it must not pass for what it starts
    tensor.pointer = e.builder.emit({OpCode::offset, {tensor.pointer, e.value_of(whole(0))}}, type);
  return boxed(std::move(tensor));
}

Object offset(Elaborator& e, Arguments& arguments) {
  const Place place = next_place(e, arguments);
  return boxed(Place{e.builder.offset(place.pointer, e.coerce(arguments.next("elements"), {DType::int64}))});
}

Object tensor_map(Elaborator& e, Arguments& arguments) {
  const Tensor tensor = e.expect<Tensor>(arguments.next("matrix"), "a tensor");
  const std::int64_t rows = e.constant_integer(arguments.next("box_rows"));
  const std::int64_t size = e.constant_integer(arguments.next("box_size"));
  const bool swizzled = arguments.optional("swizzled") == Object{true};
  const auto found = std::ranges::find_if(e.kernel.parameters, [&](const ir::Parameter& parameter) {
    return parameter.kind == ir::Parameter::Kind::dense_tensor && parameter.rank == 2 &&
           parameter.values[0] == tensor.pointer;
  });
  if (found == e.kernel.parameters.end() || !e.target->has("sm_90"))
    throw e.error("a tensor map needs sm_90 and a parameter of type T.Dense[dtype, 2]");
  if (rows < 1 || rows > 256 || size < 16 || size > 2048 || size % 16 != 0 || (swizzled && size != 128)) {
    throw e.error("a box has up to 256 rows of up to 2048 bytes in whole 16s, or of 128 if swizzled, not {} of {}",
                  rows, size);
  }
  const ir::Value handle = e.builder.fresh({DType::uint8, 1, ir::Space::global}, tensor.name + "_map");
  e.kernel.tensor_maps.push_back({handle, static_cast<int>(found - e.kernel.parameters.begin()), static_cast<int>(rows),
                                  static_cast<int>(size), swizzled ? 128 : 0});
  return boxed(Place{handle});
}

Object load(Elaborator& e, Arguments& arguments) {
  const Place place = next_place(e, arguments);
  const std::optional<Object> as = arguments.optional("dtype");
  return {e.builder.load(e.address(place, as ? std::optional(e.expect<ir::Type>(*as, "a type")) : std::nullopt))};
}

Object store(Elaborator& e, Arguments& arguments) {
  const Place place = next_place(e, arguments);
  const ir::Value value = e.expect<ir::Value>(arguments.next("value"), "a value with a type, such as T.int32(0)");
  e.builder.store(e.address(place, e.builder.type(value)), value);
  return {};
}

Object bitcast(Elaborator& e, Arguments& arguments) {
  const Object given = arguments.next("value");
  const ir::Type to = next_type(e, arguments);
  return e.map({given}, [&](const Objects& numbers) {
    const ir::Type from = e.type_of(numbers[0]);
    if (from.size() != to.size() || from.dtype == DType::boolean || to.dtype == DType::boolean) {
      throw e.error("a bitcast needs number types of one size, not {} and {}", from.to_string(), to.to_string());
    }
    return Object{e.builder.bitcast(e.value_of(numbers[0]), to)};
  });
}

Object peer(Elaborator& e, Arguments& arguments) {
  need_warps(e);
  Tensor tensor = e.expect<Tensor>(arguments.next("tile"), "a shared tile");
  const ir::Value rank = e.convert(arguments.next("rank"), {DType::int32});
  const ir::Type type = e.builder.type(tensor.pointer);
  if (type.space != ir::Space::shared) throw e.error("{} is not in shared memory", tensor.name);
  if (e.kernel.cluster > 1) tensor.pointer = e.builder.emit({OpCode::peer, {tensor.pointer, rank}}, type);
  return boxed(std::move(tensor));
}

Object shuffle(Elaborator& e, Arguments& arguments) {
  need_warps(e);
  const ir::Value value = e.value_of(arguments.next("value"));
  const ir::Value lane = e.convert(arguments.next("lane"), {DType::int32});
  return {e.builder.emit({OpCode::shuffle, {value, lane}}, e.builder.type(value))};
}

Object thread_index(Elaborator& e, Arguments& /*arguments*/) {
  need_grid(e);
  return e.kernel.threads == 1 ? whole(0) : Object{e.builder.emit({OpCode::thread_index}, {DType::int32})};
}

// On a CPU a block is one thread, which has nobody to wait for. A cluster of one needs only a barrier.
void add_synchronization(Scope& scope, OpCode code) {
  add_builtin(scope, std::string(ir::name_of(code)), [code](Elaborator& e, Arguments& arguments) {
    need_grid(e);
    const std::optional<Object> given = code == OpCode::cluster_arrive ? arguments.optional("relaxed") : std::nullopt;
    const bool relaxed = given && e.expect<bool>(*given, "True or False");
    const bool alone = e.kernel.cluster == 1 && code >= OpCode::cluster_arrive;
    if (e.target->family == Family::cpu || (alone && code == OpCode::cluster_arrive)) return Object{};
    if (code == OpCode::sync_warp) need_warps(e);
    e.builder.emit({.code = alone ? OpCode::barrier : code, .number = relaxed ? 1 : 0});
    return Object{};
  });
}

Object instruction(Elaborator& elaborator, Arguments& options) {
  constexpr std::array<std::string_view, 14> effects{
      "none",           "async_copy",   "async_commit", "async_wait", "grid_dependency", "hint",     "barrier_init",
      "barrier_arrive", "barrier_wait", "bulk_copy",    "async_mma",  "mma_commit",      "mma_wait", "proxy_fence"};
  const auto word = [&](std::string_view name, const char* otherwise) {
    return elaborator.expect<std::string>(options.optional(name).value_or(Object{std::string(otherwise)}), "a string");
  };
  const bool bare = options.positional.size() == 1 && options.positional[0].is<Function>();
  const Objects decorated = bare ? options.rest() : Objects{};
  const std::string scope = word("scope", "thread");
  const std::string effect = word("effect", "none");
  const auto* found = std::ranges::find(effects, effect);
  if (scope != "thread" && scope != "warp")
    throw elaborator.error("an instruction's scope is 'thread' or 'warp', not '{}'", scope);
  if (found == effects.end()) {
    throw elaborator.error("there is no effect '{}'; the effects are {}", effect, join(effects, ", ", std::identity()));
  }
  const auto mark = [whole_warp = scope == "warp", kind = static_cast<ir::Effect>(found - effects.begin())](
                        Elaborator& e, const Object& given) {
    Function function = e.expect<Function>(given, "a function");
    function.role = Function::Role::instruction;
    function.whole_warp = whole_warp;
    function.effect = kind;
    return boxed(std::move(function));
  };
  if (bare) return mark(elaborator, decorated[0]);
  return boxed(Builtin{"instruction",
                       [mark](Elaborator& e, Arguments& arguments) { return mark(e, arguments.next("function")); }});
}

// A language that native forms are written in.
struct Assembler {
  const char* name;
  const char* baseline;  // the feature of all targets that take it
  bool is_expression = false;
};

constexpr std::array<Assembler, 9> assemblers{{{"ptx", "sm_80"},
                                               {"amdgcn", "amd"},
                                               {"visa", "xe"},
                                               {"x86", "avx2"},
                                               {"arm", "neon"},
                                               {"cxx", "cpu", true},
                                               {"hip", "amd", true},
                                               {"opencl", "opencl", true},
                                               {"sycl", "sycl", true}}};

void add_assembler(Scope& scope, const Assembler& assembler) {
  add_builtin(scope, assembler.name, [assembler](Elaborator& e, Arguments& arguments) {
    const std::string baseline = assembler.baseline;
    const std::string pattern = e.expect<std::string>(arguments.next("pattern"), "a string");
    const std::string needs =
        e.expect<std::string>(arguments.optional("needs").value_or(Object{baseline}), "a feature's name");
    if (std::ranges::none_of(all_targets(),
                             [&](const Target& target) { return target.has(baseline) && target.has(needs); })) {
      throw e.error("no target of this kind has the feature '{}'", needs);
    }
    e.add_native_form({.needs = {baseline, needs}, .is_expression = assembler.is_expression}, pattern,
                      arguments.optional("updates"));
    const std::optional<Object> returns = baseline == "sm_80" ? arguments.optional("returns") : std::nullopt;
    return returns ? e.translate_ptx(e.expect<ir::Type>(*returns, "a type such as T.uint32")) : Object{};
  });
}

Object target_object(Elaborator& elaborator) {
  Scope& target = elaborator.new_scope(Scope::Kind::instance, "T.target");
  target.names = {{"name", {elaborator.target->name}},
                  {"warp_size", whole(elaborator.target->warp_size)},
                  {"is_gpu", {elaborator.target->family != Family::cpu}},
                  {"vector_size", whole(elaborator.target->vector_size)}};
  add_builtin(target, "has", [](Elaborator& e, Arguments& arguments) {
    return Object{e.target->has(e.expect<std::string>(arguments.next("feature"), "a feature's name"))};
  });
  return {&target};
}

}  // namespace

void add_language(Elaborator& elaborator, Scope& scope) {
  for (int number = 0; number < dtype_count; ++number) {
    scope.names[std::string(name_of(static_cast<DType>(number)))] = {ir::Type{static_cast<DType>(number)}};
  }
  scope.names["inf"] = {std::numeric_limits<double>::infinity()};
  scope.names["nan"] = {std::numeric_limits<double>::quiet_NaN()};
  scope.names["const"] = {Annotation{Annotation::Kind::constant}};
  scope.names["place"] = {Annotation{Annotation::Kind::place}};
  scope.names["any"] = {Annotation{Annotation::Kind::any}};
  scope.names["Tensor"] = {Annotation{Annotation::Kind::tensor}};
  scope.names["Dense"] = {Annotation{Annotation::Kind::dense_tensor}};
  scope.names["target"] = target_object(elaborator);

  add_builtin(scope, "grid", grid);
  add_builtin(scope, "thread_index", thread_index);
  add_builtin(scope, "block_size", [](Elaborator& e, Arguments&) {
    need_grid(e);
    return whole(e.kernel.threads);
  });
  add_builtin(scope, "cluster_size", [](Elaborator& e, Arguments&) {
    need_grid(e);
    return whole(e.kernel.cluster);
  });
  add_builtin(scope, "lane", [](Elaborator& e, Arguments& arguments) {
    return e.binary("%", thread_index(e, arguments), whole(e.target->warp_size));
  });
  add_builtin(scope, "unroll",
              [](Elaborator& e, Arguments& arguments) { return e.tuple(e.items_of(make_range(e, arguments))); });
  add_builtin(scope, "cdiv", [](Elaborator& e, Arguments& arguments) {
    const Object value = arguments.next("value");
    const Object divisor = arguments.next("divisor");
    for (const Object& given : {value, divisor}) {
      if (!given.is<Tensor>() && (!given.is_number() || is_float(e.type_of(given).dtype)))
        throw e.error("T.cdiv takes integers, not {}", e.describe(given));
    }
    return e.binary("+", e.binary("//", value, divisor), e.binary("!=", e.binary("%", value, divisor), whole(0)));
  });
  add_builtin(scope, "is_tensor",
              [](Elaborator&, Arguments& arguments) { return Object{arguments.next("object").is<Tensor>()}; });

  add_builtin(scope, "shared",
              [](Elaborator& e, Arguments& arguments) { return tile(e, arguments, ir::Space::shared); });
  add_builtin(scope, "local", [](Elaborator& e, Arguments& arguments) { return tile(e, arguments, ir::Space::local); });
  add_builtin(scope, "view", view, true);
  add_builtin(scope, "tensor_map", tensor_map);
  add_builtin(scope, "offset", offset, true);
  add_builtin(scope, "load", load, true);
  add_builtin(scope, "store", store, true);
  add_builtin(scope, "bitcast", bitcast);
  add_builtin(scope, "layout", make_layout);
  add_atomics(scope);
  add_builtin(scope, "fence", [](Elaborator& e, Arguments&) {
    need_grid(e);
    e.builder.emit({OpCode::fence});
    return Object{};
  });
  add_tiles(scope);
  add_formats(scope);

  add_builtin(scope, "peer", peer);
  add_builtin(scope, "shuffle", shuffle);
  for (const OpCode code : {OpCode::sync_warp, OpCode::barrier, OpCode::cluster_arrive, OpCode::cluster_wait})
    add_synchronization(scope, code);

  add_builtin(scope, "instruction", instruction);
  for (const Assembler& assembler : assemblers) add_assembler(scope, assembler);
}

}  // namespace bitlathe::lang
