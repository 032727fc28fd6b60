#include "weights/packed_weight.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/bit_stream.hpp"
#include "base/types/dtype.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "weights/grid_packing.hpp"
#include "weights/residency.hpp"
#include "weights/scheme_constants.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t array_alignment = 128;
constexpr std::size_t expert_arrays = 4;  // which come first

using Word = std::array<std::byte, 4>;
using SubCodeWords = std::array<Word, 8>;  // of a row and a super-block, at most

// Puts the arrays one after another, and returns the bytes that they take.
std::int64_t lay_out(std::span<ArrayView* const> arrays, void* address) {
  std::int64_t size = 0;
  for (ArrayView* array : arrays) {
    array->data = address != nullptr ? static_cast<std::byte*>(address) + size : nullptr;
    size += round_up(bytes_of(*array), array_alignment);
  }
  return size;
}

PackedWeight::Expert slices_of(const PackedWeight& weight, std::int64_t expert) {
  const std::int64_t tiles = weight.tile_of(weight.rows());
  const auto rows_of = [&](const ArrayView& array) {
    return array.shape[0] > 0 ? slice(array, expert * tiles * tile_rows, tiles * tile_rows) : array;
  };
  return {slice(weight.words, expert * tiles, tiles), slice(weight.scale_blocks, expert * tiles, tiles),
          rows_of(weight.global_scales), rows_of(weight.int8_scales)};
}

std::array<ArrayView*, 6> arrays_of(PackedWeight& weight) {
  return {&weight.words,       &weight.scale_blocks, &weight.global_scales,
          &weight.int8_scales, &weight.values,       &weight.columns};
}

std::array<ArrayView*, expert_arrays> arrays_of(PackedWeight::Expert& expert) {
  return {&expert.words, &expert.scale_blocks, &expert.global_scales, &expert.int8_scales};
}

// Calls copy(in a table of the slab, in its tiles' scale blocks, bytes) for each entry.
template <typename AnySlab, typename Copy>
void each_entry(const PackedWeight& weight, AnySlab& slab, std::span<std::byte> scale_blocks, const Copy& copy) {
  const Packing& packing = weight.packing;
  for (const Table table : all_tables) {
    const std::int64_t size = weight.scheme.entry_size(table);
    for (std::int64_t row = 0; row < slab.rows && size > 0; ++row) {
      std::int64_t place =
          row / tile_rows * weight.scale_blocks.shape[1] + packing.table_starts[table] + row % tile_rows * size;
      for (const std::int32_t group : packing.scale_block_groups) {
        if (group >= 0)
          copy(&slab.tables[table][(row * weight.scheme.groups + group) * size], &scale_blocks[place], size);
        place += packing.scale_block_size;
      }
    }
  }
}

// Calls visit(a row's sub-codes for one super-block, the first of its words in the scale blocks).
template <typename AnySlab, typename Visit>
void each_super_block(const PackedWeight& weight, AnySlab& slab, std::span<std::byte> scale_blocks,
                      const Visit& visit) {
  const Scheme& scheme = weight.scheme;
  const std::int64_t in_row = scheme.sub_blocks();
  const std::int64_t count = SubScales::super_block / scheme.finest_group();
  for (std::int64_t i = 0; i < slab.rows * scheme.groups && in_row > 0; ++i) {
    const auto [row, group] = std::div(i, scheme.groups);
    visit(std::span(slab.sub_codes).subspan(row * in_row + group * count, std::min(count, in_row - group * count)),
          &scale_blocks[row / tile_rows * weight.scale_blocks.shape[1] + group * weight.packing.scale_block_size +
                        weight.packing.sub_scales_start + row % tile_rows * sizeof(Word)]);
  }
}

// `measure` gets each slab, and its first row.
Magnitudes magnitudes_of(const WeightSource& source,
                         const std::function<Magnitudes(const Slab&, std::int64_t)>& measure) {
  Magnitudes all;
  std::mutex mutex;
  for_each_slab(source.shape, [&](std::int64_t first_row, std::int64_t count) {
    const Magnitudes of_slab = measure(source.slab(first_row, count), first_row);
    const std::scoped_lock lock(mutex);
    all.include(of_slab);
  });
  return all;
}

}  // namespace

PackedWeight::PackedWeight(Shape given_shape, Scheme given_scheme, const Device::Facts& given_facts)
    : shape(std::move(given_shape)),
      scheme(std::move(given_scheme)),
      packing(scheme, given_facts.target),
      levels(decoding_to_levels(scheme.format)),
      facts(given_facts) {
  const auto unplaced = [&](DType dtype, const Shape& extents) {
    return ArrayView{nullptr, dtype, extents, row_major_strides(extents), facts.memory};
  };
  const std::int64_t row_tiles = tile_of(element_count(shape) / scheme.columns);
  words = unplaced(DType::uint32, {row_tiles, packing.k_tiles * packing.tile_words});
  scale_blocks = unplaced(DType::uint8, {row_tiles, std::ssize(packing.scale_block_groups) * packing.scale_block_size});
  global_scales = unplaced(DType::float32, {scheme.has_global_scale ? row_tiles * tile_rows : 0});
  const bool has_int8_scales = facts.target.has("sm_90a") && can_be_requantized(scheme, packing);
  int8_scales = unplaced(DType::float32, {has_int8_scales ? row_tiles * tile_rows : 0});
  columns = unplaced(DType::int32, {packing.reordered ? packing.columns() : 0});
  const bool listed = scheme.format.kind != Format::Kind::integer && scheme.format.kind != Format::Kind::wide;
  values = unplaced(DType::float32, {listed ? std::max(1 << scheme.format.bits, 16) : 0});
  points = unplaced(DType::uint32, {packing.grid != nullptr ? std::ssize(packing.grid->points) : 0});
  size = lay_out(arrays_of(*this), nullptr);
}

PackedWeight::PackedWeight(Shape given_shape, Scheme given_scheme, Device& given_device, bool experts_apart)
    : PackedWeight(std::move(given_shape), std::move(given_scheme), given_device.facts) {
  device = &given_device;
  const std::array all = arrays_of(*this);
  const auto arrays = std::span(all).subspan(experts_apart ? expert_arrays : 0);
  memory = device->allocate(lay_out(arrays, nullptr));
  lay_out(arrays, memory.get());
  if (experts_apart) expert_addresses.resize(shape[0]);
}

void PackedWeight::place_at(void* address) { lay_out(arrays_of(*this), address); }

void PackedWeight::upload_descriptions() {
  std::vector<float> listed_values = scheme.format.values;
  listed_values.resize(values.shape[0]);
  const Stream stream = device->thread_stream();
  if (packing.grid != nullptr) points.data = device->constant(std::as_bytes(std::span(packing.grid->points)));
  device->upload(values.data, listed_values.data(), bytes_of(values), stream);
  if (packing.reordered) device->upload(columns.data, packing.source_columns(scheme).data(), bytes_of(columns), stream);
}

std::int64_t PackedWeight::tile_of(std::int64_t row) const {
  return row / rows() * ceil_div(rows(), tile_rows) + row % rows() / tile_rows;
}

std::array<Argument, 6> PackedWeight::fields(Expert arrays) const {
  const bool is_settled = !slots;
  return {Argument(std::move(arrays.words), is_settled),
          Argument(std::move(arrays.scale_blocks), is_settled),
          Argument(std::move(arrays.global_scales), is_settled),
          Argument(std::move(arrays.int8_scales), is_settled),
          Argument(values, true),
          Argument(points, true)};
}

std::array<Argument, std::tuple_size_v<SchemeFields>> PackedWeight::scheme_arguments() const {
  return std::apply([](const auto&... field) { return std::array{Argument(field.second)...}; },
                    scheme_fields(scheme, packing));
}

PackedWeight::Expert PackedWeight::expert(std::int64_t number) const {
  if (shape.size() == 2) return all_experts();
  return has_experts_apart() ? expert_at(expert_addresses[number]) : slices_of(*this, number);
}

PackedWeight::Expert PackedWeight::expert_at(void* address) const {
  Expert views = slices_of(*this, 0);
  lay_out(arrays_of(views), address);
  return views;
}

std::int64_t PackedWeight::expert_size() const {
  Expert views = slices_of(*this, 0);
  return lay_out(arrays_of(views), nullptr);
}

void for_each_slab(const Shape& shape, const std::function<void(std::int64_t, std::int64_t)>& visit) {
  const std::int64_t rows = shape.end()[-2];
  const std::int64_t slab_rows = round_up(ceil_div(slab_codes, shape.back()), tile_rows);
  const std::int64_t per_expert = ceil_div(rows, slab_rows);
  cpu::parallel_for(per_expert * (shape.size() == 3 ? shape[0] : 1), [&](std::int64_t slab) {
    const std::int64_t first = slab % per_expert * slab_rows;
    visit(slab / per_expert * rows + first, std::min(slab_rows, rows - first));
  });
}

void PackedWeight::pack_codes(const Slab& slab, const ArrayView& tiles) const {
  const Stream stream = device->thread_stream();
  if (packing.grid != nullptr)
    return device->upload(tiles.data, packed_points(scheme, slab).data(), bytes_of(tiles), stream);
  const Array codes = scratch_array(*device, DType::uint16, {slab.rows, scheme.columns}, stream);
  device->upload(codes.view.data, slab.codes.data(), bytes_of(codes.view), stream);
  device->executable(packing_request("pack", scheme.format.bits))
      .run({codes.view, columns, tiles, std::int64_t{scheme.format.flip}}, stream);
}

void PackedWeight::unpack_codes(const ArrayView& tiles, Slab& slab) const {
  const Stream stream = device->thread_stream();
  if (packing.grid != nullptr) {
    std::vector<std::uint32_t> copy(element_count(tiles.shape));
    device->download(copy.data(), tiles.data, bytes_of(tiles), stream);
    return unpack_points(scheme, copy, slab);
  }
  const Array codes = scratch_array(*device, DType::uint16, {slab.rows, scheme.columns}, stream);
  device->executable(packing_request("unpack", scheme.format.bits))
      .run({codes.view, columns, tiles, std::int64_t{scheme.format.flip}}, stream);
  device->download(slab.codes.data(), codes.view.data, bytes_of(codes.view), stream);
}

Magnitudes PackedWeight::pack(const Slab& slab, std::int64_t first_row) {
  const Stream stream = device->thread_stream();
  const Expert views = expert(first_row / rows());
  const std::int64_t first = tile_of(first_row % rows());
  const std::int64_t count = ceil_div(slab.rows, tile_rows);
  pack_codes(slab, slice(views.words, first, count));

  std::vector<std::byte> bytes(count * scale_blocks.shape[1]);
  each_entry(*this, slab, bytes, [](const std::byte* plain, std::byte* packed, std::int64_t length) {
    std::memcpy(packed, plain, length);
  });
  each_super_block(*this, slab, bytes, [&](std::span<const Code> sub_codes, std::byte* packed) {
    std::array<Code, SubScales::super_block / min_group_size> room{};
    const std::span whole = std::span(room).first(SubScales::super_block / scheme.sub_scales.size);
    std::fill(std::ranges::copy(sub_codes, whole.begin()).out, whole.end(), scheme.sub_scales.bias);  // scales of 0
    SubCodeWords in_order{};
    write_fields(reinterpret_cast<std::byte*>(in_order.data()), scheme.sub_code_bits(), whole);
    for (std::size_t i = 0; 32 * i < whole.size() * scheme.sub_code_bits(); ++i)
      std::memcpy(packed + i * tile_rows * sizeof(Word), &in_order.at(i), sizeof(Word));
  });
  device->upload(slice(views.scale_blocks, first, count).data, bytes.data(), std::ssize(bytes), stream);

  const auto upload_rows = [&](const ArrayView& of_rows, std::vector<float> numbers) {
    if (numbers.empty()) return;
    numbers.resize(count * tile_rows);
    const ArrayView part = slice(of_rows, first * tile_rows, count * tile_rows);
    device->upload(part.data, numbers.data(), bytes_of(part), stream);
  };
  std::vector<float> steps(int8_scales.shape[0] > 0 ? slab.rows : 0);
  const Magnitudes of_slab(scheme, slab, steps);
  upload_rows(views.global_scales, slab.global_scales);
  upload_rows(views.int8_scales, std::move(steps));
  return of_slab;
}

Slab PackedWeight::unpack(std::int64_t first_row, std::int64_t row_count) const {
  Slab slab(scheme, row_count);
  const Stream stream = device->thread_stream();
  const Expert views = expert(first_row / rows());
  const std::int64_t first = tile_of(first_row % rows());
  const std::int64_t count = ceil_div(row_count, tile_rows);
  unpack_codes(slice(views.words, first, count), slab);

  std::vector<std::byte> bytes(count * scale_blocks.shape[1]);
  device->download(bytes.data(), slice(views.scale_blocks, first, count).data, std::ssize(bytes), stream);
  each_entry(*this, slab, bytes, [](std::byte* plain, const std::byte* packed, std::int64_t length) {
    std::memcpy(plain, packed, length);
  });
  each_super_block(*this, slab, bytes, [&](std::span<Code> sub_codes, const std::byte* packed) {
    SubCodeWords in_order{};
    for (std::size_t i = 0; 32 * i < sub_codes.size() * scheme.sub_code_bits(); ++i)
      std::memcpy(&in_order.at(i), packed + i * tile_rows * sizeof(Word), sizeof(Word));
    read_fields(reinterpret_cast<const std::byte*>(in_order.data()), scheme.sub_code_bits(), sub_codes);
  });
  if (!scheme.has_global_scale) return slab;
  const ArrayView scales = slice(views.global_scales, first * tile_rows, row_count);
  device->download(slab.global_scales.data(), scales.data, bytes_of(scales), stream);
  return slab;
}

// Each slab ends with an upload, so the weight is then settled on every stream.
Magnitudes PackedWeight::fill(const WeightSource& source, std::int64_t first_expert) {
  if (!has_experts_apart()) upload_descriptions();
  if (packing.grid == nullptr)
    device->executable(packing_request("pack", scheme.format.bits));  // once, before the threads all want it
  return magnitudes_of(source,
                       [&](const Slab& slab, std::int64_t row) { return pack(slab, first_expert * rows() + row); });
}

std::shared_ptr<PackedWeight> packed_from(Device& device, const WeightSource& source) {
  auto weight = std::make_shared<PackedWeight>(source.shape, source.scheme, device);
  weight->magnitudes = weight->fill(source);
  return weight;
}

Weight packed_on(Device& device, const WeightSource& source) { return Weight(packed_from(device, source)); }

Weight described_for(const Device::Facts& facts, const WeightSource& source, const Shape& shape) {
  const auto weight = std::make_shared<PackedWeight>(shape, source.scheme, facts);
  weight->magnitudes = magnitudes_of(source, [&](const Slab& slab, std::int64_t /*row*/) {
    std::vector<float> steps(weight->int8_scales.shape[0] > 0 ? slab.rows : 0);
    return Magnitudes(source.scheme, slab, steps);
  });
  return Weight(weight);
}

Kernels packing_kernels(const PackedWeight& weight) {
  const int bits = weight.scheme.format.bits;
  return {std::make_shared<LazyKernel>(packing_request("pack", bits)),
          std::make_shared<LazyKernel>(packing_request("unpack", bits))};
}

WeightSource source_of(const Weight& weight) {
  return {weight.shape(), weight.packed().scheme, [weight](std::int64_t first_row, std::int64_t rows) {
            const PackedWeight& packed = weight.packed();
            const Hold hold(packed, packed.has_experts_apart() ? first_row / packed.rows() : 0,
                            packed.device->thread_stream(), false);
            const std::int64_t skipped = first_row % packed.rows() % tile_rows;
            Slab whole = packed.unpack(first_row - skipped, skipped + rows);
            if (skipped == 0) return whole;
            Slab slab(packed.scheme, rows);
            copy_rows(packed.scheme, whole, skipped, packed.scheme, slab, 0, rows);
            return slab;
          }};
}

}  // namespace bitlathe
