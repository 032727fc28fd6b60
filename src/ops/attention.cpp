#include "ops/attention.hpp"

#include <algorithm>
#include <bit>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "ops/requests.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t cpu_tile_rows = 32;
constexpr std::int64_t half_a_multiprocessor = 112 << 10;  // of shared memory; a matmul has the other half

struct TilePlan {
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t stages;
  std::int64_t threads;
};

// The largest tiles that fit in shared memory, and whose accumulators fit in registers.
TilePlan tile_plan(const Target& target, std::int64_t width, DType dtype, bool is_decode) {
  const bool has_mma = target.has("warps") && size_of(dtype) == 2;
  const bool is_large = has_mma && target.has("sm_90a") && width <= 256;
  const std::int64_t queries = is_decode || !has_mma || width > 256 ? 16 : is_large ? 128 : 64;
  TilePlan plan{queries,
                !has_mma                                 ? 32
                : is_large && width <= 128 && !is_decode ? 128
                                                         : 64,
                2, queries == 128 ? 256 : 128};
  const auto fits = [&] {
    const std::int64_t converted = queries == 16 || !target.has("sm_80") ? queries * std::max(plan.keys, width) * 4 : 0;
    return (queries + 2 * plan.stages * plan.keys) * width * size_of(dtype) + converted + 2048 <= target.shared_limit;
  };
  while (!fits() && plan.keys > 16) plan.keys /= 2;
  if (!fits()) plan.stages = 1;
  return plan;
}

// The queries that a block takes together: as many of those that share their keys as an `mma` has rows for.
std::int64_t queries_together(const Attention& call) {
  const std::int64_t sharing = call.out.shape[1] / call.keys.shape[1];
  std::int64_t group = std::min<std::int64_t>(sharing, 16);
  while (sharing % group != 0) --group;
  return group;
}

Request attention_request(std::string module, std::string name, DType dtype,
                          std::initializer_list<std::string_view> arrays, lang::Constants constants) {
  for (const std::string_view array : arrays) constants[text("{}.dtype", array)] = dtype;
  return {std::move(module), std::move(name), std::move(constants)};
}

lang::Constants constants_of(const TilePlan& plan, std::int64_t width) {
  return {{"plan.queries", plan.queries},
          {"plan.keys", plan.keys},
          {"plan.stages", plan.stages},
          {"plan.threads", plan.threads},
          {"plan.width", width}};
}

class AttentionLaunches {
 public:
  AttentionLaunches(const Device::Facts& device, const Attention& call)
      : device_(&device), call_(&call), dtype_(call.heads.dtype), width_(call.heads.shape[2]) {}

  LaunchList all() && {
    const Attention& call = *call_;
    if (device_->target.family == Family::cpu) {
      add_on_cpu();
    } else {
      const bool is_fused = decode_stages() > 0;
      if (!is_fused || call.singles < call.heads.shape[0]) add_rotation(is_fused ? call.singles : 0);
      if (call.singles > 0) is_fused ? add_fused_decode() : add_decode();
      if (call.tiles.shape[0] > 0) add_prefill();
    }
    return std::move(list_);
  }

 private:
  [[nodiscard]] std::array<Argument, 2> places(std::int64_t first_row = 0) const {
    return {Argument(slice(call_->rows, first_row, call_->rows.shape[0] - first_row), true),
            Argument(call_->pages, true)};
  }

  [[nodiscard]] std::array<Argument, 4> rope() const {
    const Rope& rope = call_->rope;
    return {Argument(rope.frequencies, true), Argument(rope.norm_weights, true), rope.amplitude, rope.epsilon};
  }

  std::array<Argument, 3> result(std::int64_t rows, std::int64_t splits) {
    const ArrayView out = slice(call_->out, 0, rows);
    if (splits == 1) return {out, Argument(), Argument()};
    return {out, list_.workspace(DType::float32, {rows, out.shape[1], splits, width_}),
            list_.workspace(DType::float32, {rows, out.shape[1], splits})};
  }

  void add_join(const std::array<Argument, 3>& result) {
    if (result[1].array() != nullptr) list_.add(lazy(join_request(dtype_)), result, std::int64_t{device_->processors});
  }

  void add_on_cpu() {
    const Attention& call = *call_;
    const std::int64_t rows = call.heads.shape[0];
    ArrayView keys = with_axes_swapped(call.keys, 2, 3);
    std::tie(keys.strides[2], keys.strides[3]) = std::pair(page_tokens, 1);
    const std::array fields = result(rows, call.singles == rows ? call.splits : 1);
    list_.add(lazy(cpu_attention_request("rotate", keys.dtype)), call.heads, keys, call.values, places(), rope());
    list_.add(lazy(cpu_attention_request("attend", keys.dtype)), call.heads, keys, call.values, places(), call.tiles,
              fields, call.singles == rows ? 1 : cpu_tile_rows, call.window, call.scale);
    add_join(fields);
  }

  void add_rotation(std::int64_t first_row) {
    const Attention& call = *call_;
    const std::int64_t pairs = call.rope.frequencies.shape[1];
    const lang::Constants shape{{"shape.queries", call.out.shape[1]},
                                {"shape.keys", call.keys.shape[1]},
                                {"shape.width", width_},
                                {"shape.pairs", pairs}};
    list_.add(lazy(attention_request("attention.tiles", "rotate", dtype_, {"heads", "keys", "values"}, shape)),
              slice(call.heads, first_row, call.heads.shape[0] - first_row), with_axes_swapped(call.keys, 1, 2),
              with_axes_swapped(call.values, 1, 2), places(first_row), rope());
  }

  void add_prefill() {
    const Attention& call = *call_;
    const lang::Constants plan = constants_of(tile_plan(device_->target, width_, dtype_, false), width_);
    list_.add(lazy(attention_request("attention.tiles", "prefill", dtype_, {"q", "keys", "values", "out"}, plan)),
              slice(with_axes_swapped(call.heads, 0, 1), 0, call.out.shape[1]), call.keys, call.values, places(),
              call.tiles, with_axes_swapped(call.out, 0, 1), call.window, call.scale);
  }

  void add_decode() {
    const Attention& call = *call_;
    lang::Constants plan = constants_of(tile_plan(device_->target, width_, dtype_, true), width_);
    plan["plan.group"] = queries_together(call);
    const std::array fields = result(call.singles, call.splits);
    list_.add(
        lazy(attention_request("attention.tiles", "decode", dtype_, {"heads", "keys", "values", "result.out"}, plan)),
        call.heads, call.keys, call.values, places(), fields, call.window, call.scale);
    add_join(fields);
  }

  // Of kernels/attention/cuda_decode.py, or 0 where that cannot run. A stage has 128 rows, in its four warps.
  [[nodiscard]] std::int64_t decode_stages() const {
    const Target& target = device_->target;
    if (!target.has("sm_80") || size_of(dtype_) != 2 || width_ > 256) return 0;
    const std::int64_t rows = std::min(target.shared_limit, half_a_multiprocessor) / (2 * (width_ + 8));
    const bool is_crowded =
        call_->singles * call_->splits * call_->keys.shape[1] > 2 * std::int64_t{device_->processors};
    return std::min<std::int64_t>((rows - queries_together(*call_) - 2) / 128, is_crowded ? 2 : 4);
  }

  void add_fused_decode() {
    const Attention& call = *call_;
    const Request request =
        attention_request("attention.cuda_decode", "decode", dtype_,
                          {"heads", "past.keys", "past.values", "cache.keys", "cache.values", "result.out"},
                          {{"plan.width", width_},
                           {"plan.pairs", call.rope.frequencies.shape[1]},
                           {"plan.group", queries_together(call)},
                           {"plan.stages", decode_stages()}});
    const std::array fields = result(call.singles, call.splits);
    list_.add(lazy(request), slice(call.heads, 0, call.singles), Argument(call.keys, true), Argument(call.values, true),
              call.keys, call.values, places(), rope(), fields, call.window, call.scale,
              std::int64_t{device_->processors});
    add_join(fields);
  }

  const Device::Facts* device_;
  const Attention* call_;
  DType dtype_;
  std::int64_t width_;
  LaunchList list_;
};

}  // namespace

std::int64_t query_tile_rows(const Target& target, std::int64_t width, DType dtype) {
  return target.family == Family::cpu ? cpu_tile_rows : tile_plan(target, width, dtype, false).queries;
}

// No block should have more than a processor's share of the keys. But joining the splits takes as long as a GPU's block
// needs for a few hundred. A CPU's threads balance better with several blocks each.
std::int64_t attention_splits(const Device::Facts& device, std::int64_t key_heads, std::int64_t longest,
                              std::int64_t total) {
  const bool on_cpu = device.target.family == Family::cpu;
  if (longest <= (on_cpu ? page_tokens : 384)) return 1;
  const std::int64_t wanted = longest * device.processors * (on_cpu ? 4 : 1) / (total * key_heads);
  return static_cast<std::int64_t>(
      std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(wanted, 1, most_attention_splits)));
}

LaunchList attention_launches(const Device::Facts& device, const Attention& call) {
  return AttentionLaunches(device, call).all();
}

}  // namespace bitlathe
