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
TilePlan tile_plan(const Target& target, std::int64_t width, DType dtype, bool is_decode, bool is_int8 = false) {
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
    const std::int64_t for_key = is_int8 ? plan.stages + size_of(dtype) : plan.stages * size_of(dtype);
    return (queries * size_of(dtype) + 2 * plan.keys * for_key) * width + converted + 2048 <= target.shared_limit;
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
  using Names = std::initializer_list<std::string_view>;

  [[nodiscard]] auto kernel(std::string module, std::string name, Names activations, Names cached,
                            lang::Constants constants) const {
    for (const std::string_view array : activations) constants[text("{}.dtype", array)] = dtype_;
    for (const std::string_view array : cached) constants[text("{}.dtype", array)] = call_->keys.dtype;
    return lazy({std::move(module), std::move(name), std::move(constants)});
  }

  [[nodiscard]] std::int64_t new_key_heads() const { return (call_->heads.shape[1] - call_->out.shape[1]) / 2; }

  [[nodiscard]] lang::Constants plan_for(bool is_decode) const {
    return constants_of(tile_plan(device_->target, width_, dtype_, is_decode, call_->scales.has_value()), width_);
  }

  [[nodiscard]] std::array<Argument, 2> places(std::int64_t first_row = 0) const {
    return {Argument(slice(call_->rows, first_row, call_->rows.shape[0] - first_row), true),
            Argument(call_->pages, true)};
  }

  [[nodiscard]] std::array<Argument, 4> rope() const {
    const Rope& rope = call_->rope;
    return {Argument(rope.frequencies, true), Argument(rope.norm_weights, true), rope.amplitude, rope.epsilon};
  }

  std::array<Argument, 4> result(std::int64_t rows, std::int64_t splits) {
    const ArrayView out = slice(call_->out, 0, rows);
    const Argument sinks(call_->sinks, true);
    if (splits == 1) return {out, Argument(), Argument(), sinks};
    return {out, list_.workspace(DType::float32, {rows, out.shape[1], splits, width_}),
            list_.workspace(DType::float32, {rows, out.shape[1], splits}), sinks};
  }

  void add_join(const std::array<Argument, 4>& result) {
    if (result[1].array() != nullptr) list_.add(lazy(join_request(dtype_)), result, std::int64_t{device_->processors});
  }

  void add_on_cpu() {
    const Attention& call = *call_;
    const std::int64_t rows = call.heads.shape[0];
    ArrayView keys = with_axes_swapped(call.keys, 2, 3);
    std::tie(keys.strides[2], keys.strides[3]) = std::pair(page_tokens, 1);
    const std::array fields = result(rows, call.singles == rows ? call.splits : 1);
    ArrayView written = keys;
    written.shape[1] = new_key_heads();
    list_.add(lazy(cpu_attention_request("rotate", keys.dtype)), call.heads, written, call.values, call.scales,
              places(), rope());
    list_.add(lazy(cpu_attention_request("attend", keys.dtype)), call.heads, keys, call.values, call.scales, places(),
              call.tiles, fields, call.singles == rows ? 1 : call.tile_rows, call.window, call.scale);
    add_join(fields);
  }

  void add_rotation(std::int64_t first_row) {
    const Attention& call = *call_;
    const std::int64_t pairs = call.rope.frequencies.shape[1];
    const lang::Constants shape{{"shape.queries", call.out.shape[1]},
                                {"shape.keys", new_key_heads()},
                                {"shape.width", width_},
                                {"shape.pairs", pairs},
                                {"shape.norms", call.rope.norm_weights ? call.rope.norm_weights->shape[0] : 0},
                                {"scales.aligned", false}};
    std::optional<ArrayView> scales = call.scales;
    if (scales) scales = with_axes_swapped(with_axes_swapped(*scales, 1, 3), 2, 3);
    list_.add(kernel("attention.tiles", "rotate", {"heads"}, {"keys", "values"}, shape),
              slice(call.heads, first_row, call.heads.shape[0] - first_row), with_axes_swapped(call.keys, 1, 2),
              with_axes_swapped(call.values, 1, 2), scales, places(first_row), rope());
  }

  void add_prefill() {
    const Attention& call = *call_;
    list_.add(kernel("attention.tiles", "prefill", {"q", "out"}, {"past.keys", "past.values"}, plan_for(false)),
              slice(with_axes_swapped(call.heads, 0, 1), 0, call.out.shape[1]), call.keys, call.values, call.scales,
              places(), call.tiles, with_axes_swapped(call.out, 0, 1), Argument(call.sinks, true), call.tile_rows,
              call.window, call.scale);
  }

  void add_decode() {
    const Attention& call = *call_;
    lang::Constants plan = plan_for(true);
    plan["result.sinks.aligned"] = false;
    plan["plan.group"] = queries_together(call);
    const std::array fields = result(call.singles, call.splits);
    list_.add(kernel("attention.tiles", "decode", {"heads", "result.out"}, {"past.keys", "past.values"}, plan),
              call.heads, call.keys, call.values, call.scales, places(), fields, call.window, call.scale);
    add_join(fields);
  }

  // Of kernels/attention/cuda_decode.py, or 0 where that cannot run. A stage has 128 rows, in its four warps.
  [[nodiscard]] std::int64_t decode_stages() const {
    const Target& target = device_->target;
    const std::int64_t size = size_of(call_->keys.dtype);
    if (!target.has("sm_80") || size_of(dtype_) != 2 || width_ > 256 || width_ * size % 32 != 0 || new_key_heads() == 0)
      return 0;
    const std::int64_t fresh = (queries_together(*call_) + 2) * (2 * width_ + 16) + 256;
    const std::int64_t stage = 128 * (width_ * size + 16 + (call_->scales ? 4 : 0));
    const bool is_crowded =
        call_->singles * call_->splits * call_->keys.shape[1] > 2 * std::int64_t{device_->processors};
    return std::min<std::int64_t>((std::min(target.shared_limit, half_a_multiprocessor) - fresh) / stage,
                                  (is_crowded ? 4 : 8) / size);
  }

  void add_fused_decode() {
    const Attention& call = *call_;
    const auto decode = kernel("attention.cuda_decode", "decode", {"heads", "result.out"},
                               {"past.keys", "past.values", "cache.keys", "cache.values"},
                               {{"plan.width", width_},
                                {"plan.pairs", call.rope.frequencies.shape[1]},
                                {"plan.group", queries_together(call)},
                                {"plan.stages", decode_stages()}});
    const std::array fields = result(call.singles, call.splits);
    list_.add(decode, slice(call.heads, 0, call.singles), Argument(call.keys, true), Argument(call.values, true),
              Argument(call.scales, true), call.keys, call.values, call.scales, places(), rope(), fields, call.window,
              call.scale, std::int64_t{device_->processors});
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
