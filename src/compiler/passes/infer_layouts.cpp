// Each operation on tiles runs over its elements in some spread, and wants each fragment that it uses to lie the same
// way. Spreads start from annotations and from the tensor cores, and pass from tile to operation to tile, the largest
// first. Where nothing decides, memory is read in rows. A fragment that lies otherwise goes through shared memory.
#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <queue>

#include "base/support/environment.hpp"
#include "base/support/integers.hpp"
#include "compiler/lang/elaborator.hpp"
#include "compiler/passes/insertions.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

constexpr std::int64_t most_per_thread = 1024;  // elements of one tile in one thread of a GPU

struct Access {
  Value* tile;                           // the operand that names it
  std::optional<std::vector<int>> axes;  // the operation's axis for each of the tile's; none if they are computed
  bool writes = false;
  std::int64_t whole_rows = 0;  // of so many elements, if a thread needs all of each row of which it has a part

  [[nodiscard]] Spread wanted_by(const Spread& operation) const {
    return whole_rows > 0 ? Spread({operation.axes()[0], {{whole_rows}}}) : operation.picked(*axes);
  }
};

struct Site {
  Op* op;
  std::vector<Access> accesses = {};
  std::optional<Spread> first_operand = {};  // how a product would take it in registers
  const Op* keeper = nullptr;                // a loop all through which that may stay the same
};

// The widest that divides a row. Eight rows of it then cover each bank once.
int span_for(const Shape& shape, ir::Type type) {
  const std::int64_t row = shape.back() * type.size();
  return shape.size() == 2 && shape[0] % 8 == 0 && row % 32 == 0 ? static_cast<int>(std::gcd(row, 128)) : 0;
}

class Inference {
 public:
  Inference(ir::Kernel& kernel, const Target& target)
      : kernel_(&kernel), uses_(kernel), library_(kernel, target), insertions_(kernel) {
    walk(kernel.body, [&](Op& op) {
      if (is_on_tiles(op.code)) add_site(op);
      if (op.result && kernel.is_tile(*op.result) && !is_fragment(*op.result) && !tile(*op.result).plain &&
          std::ranges::count(uses_.users(*op.result), OpCode::per_thread, &Op::code) == 0)
        tile(*op.result).span = span_for(tile(*op.result).shape, kernel.type(*op.result));
    });
  }

  void run() {
    const bool rows_first = std::ranges::any_of(sites_, [&](const Site& site) {
      return site.op->code == OpCode::reduce || (site.op->code == OpCode::gemm && is_fragment(site.op->operands[0]));
    });
    for (int site = 0; site < std::ssize(sites_); ++site) {
      if (sites_[site].op->code == OpCode::gemm) plan_product(sites_[site], rows_first);
      waiting_.emplace(domain(sites_[site]).count(), -site);
    }
    propagate();
    for (int site = 0; site < std::ssize(sites_); ++site) {
      if (domain(sites_[site]).spread) continue;
      domain(sites_[site]).spread = in_squares(sites_[site]);
      waiting_.emplace(0, -site);
      propagate();
    }
    std::vector<int> order(sites_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int site) {
      return std::pair(domain(sites_[site]).count(), run_of(*sites_[site].op));
    });
    for (const int site : order) {
      if (domain(sites_[site]).spread) continue;
      domain(sites_[site]).spread = in_rows(sites_[site]);
      waiting_.emplace(0, -site);
      propagate();
    }
    for (Site& site : sites_) settle(site);
    insertions_.apply();
  }

 private:
  ir::Tile& tile(Value value) { return kernel_->tile(value); }
  ir::Tile& domain(const Site& site) { return kernel_->tiles[site.op->number]; }
  [[nodiscard]] bool is_fragment(Value value) const { return kernel_->type(value).space == ir::Space::fragment; }

  [[nodiscard]] bool is_memory(Value value) const {
    return kernel_->type(value).space == ir::Space::global || kernel_->type(value).space == ir::Space::shared;
  }

  std::optional<std::vector<int>> axes_of(const Op& element, const Op& loop) {
    const std::vector<Value>& arguments = loop.regions[0].arguments;
    std::vector<int> axes;
    for (const std::int64_t extent : tile(element.operands[0]).shape) {
      const auto axis = std::ranges::find(arguments, element.operands[1 + axes.size()]) - arguments.begin();
      const bool matches = axis < std::ssize(arguments) && kernel_->tiles[loop.number].shape[axis] == extent &&
                           std::ranges::count(axes, axis) == 0;
      if (extent > 1 && !matches) return std::nullopt;
      axes.push_back(extent > 1 ? static_cast<int>(axis) : -1);
    }
    return axes;
  }

  void add_site(Op& op) {
    Site& site = sites_.emplace_back(Site{&op});
    for (std::size_t i = op.code == OpCode::gemm ? ir::gemm_accumulator : 0; i < op.operands.size(); ++i) {
      if (!is_fragment(op.operands[i])) continue;
      std::vector<int> axes;
      for (const std::int64_t extent : tile(op.operands[i]).shape)
        axes.push_back(extent > 1 ? static_cast<int>(axes.size()) : -1);
      site.accesses.push_back({&op.operands[i], axes, op.code == OpCode::gemm || i == 1});
      if (op.code == OpCode::decode && i == 2) site.accesses.back().whole_rows = tile(op.operands[i]).shape[1];
    }
    if (op.code == OpCode::parallel) {
      walk(op.regions[0], [&](Op& inner) {
        if (inner.code != OpCode::element || !is_fragment(inner.operands[0])) return;
        const bool writes = std::ranges::count(uses_.users(*inner.result), OpCode::store, &Op::code) > 0;
        site.accesses.push_back({inner.operands.data(), axes_of(inner, op), writes});
      });
    }
    for (const Access& access : site.accesses) sites_of_[*access.tile].push_back(static_cast<int>(sites_.size()) - 1);
  }

  // The loop around a product, unless each turn makes the fragment anew from memory or from an accumulator. The
  // ptxas of CUDA 13.0 may reuse the registers of such a `wgmma` operand for another, so it goes through shared memory.
  [[nodiscard]] const Op* loop_that_keeps(const Op& product, Value fragment) const {
    const Op* loop = uses_.parent(product);
    while (loop != nullptr && loop->code == OpCode::if_else) loop = uses_.parent(*loop);
    if (loop == nullptr) return nullptr;
    std::set<Value> fresh;
    for (const Site& site : sites_) {
      if (uses_.child_of(loop, *site.op) == nullptr) continue;
      const bool always_runs = uses_.child_of(uses_.parent(*site.op), product) != nullptr;
      std::vector<Touch> touches = uses_.touches(*site.op);
      for (const ir::Region& body : site.op->regions)
        walk(body, [&](const Op& op) { std::ranges::copy(uses_.touches(op), std::back_inserter(touches)); });
      const bool is_fresh = std::ranges::any_of(touches, [&](const Touch& touch) {
        return !touch.writes && ((always_runs && is_memory(touch.memory)) || fresh.contains(touch.memory));
      });
      for (const Touch& touch : touches) {
        if (touch.writes && is_fresh) fresh.insert(touch.memory);
      }
    }
    return fresh.contains(fragment) ? nullptr : loop;
  }

  void plan_product(Site& site, bool rows_first) {
    Op& op = *site.op;
    const auto [a, b] = std::pair(op.operands[ir::gemm_a], op.operands[ir::gemm_b]);
    const auto number = [&](int operand) { return lang::whole(*library_.builder.known_integer(op.operands[operand])); };
    library_.builder.where = op.where;
    const lang::Objects plan = library_.items_of(library_.call_library(
        "gemm", "plan",
        {library_.integers({domain(site).shape[0], domain(site).shape[1], tile(b).count() / domain(site).shape[1]}),
         {kernel_->type(a).scalar()},
         {kernel_->type(op.operands[ir::gemm_accumulator]).scalar()},
         {is_fragment(a) || tile(a).span > 0},
         lang::whole(tile(b).span),
         number(ir::gemm_transpose_b),
         number(ir::gemm_warps_m),
         number(ir::gemm_reading),
         library_.integers({kernel_->threads, registers_at_hand(*kernel_)}),
         {rows_first}}));
    op.text = *plan[0].get<std::string>();
    if (const auto* reason = plan[3].get<std::string>())
      log(op.where.annotate(text("this product gets no tensor cores: {}", *reason)));
    domain(site).spread = library_.spread_from(plan[1]);
    site.first_operand = library_.spread_from(plan[2]);
    if (op.text == "wgmma" && is_fragment(a)) site.keeper = loop_that_keeps(op, a);
    if (domain(site).spread) give(op.operands[ir::gemm_accumulator], *domain(site).spread);
  }

  void give(Value fragment, const Spread& spread) {
    if (tile(fragment).spread) return;
    tile(fragment).spread = spread;
    for (const int site : sites_of_[fragment]) waiting_.emplace(domain(sites_[site]).count(), -site);
  }

  bool covers(const Site& site, const Access& access) {
    return access.axes && tile(*access.tile).count() == domain(site).count();
  }

  void propagate() {
    while (!waiting_.empty()) {
      const Site& site = sites_[-waiting_.top().second];
      waiting_.pop();
      std::optional<Spread>& spread = domain(site).spread;
      for (const Access& access : site.accesses) {
        if (spread || !covers(site, access) || !tile(*access.tile).spread) continue;
        std::vector<int> inverse(domain(site).shape.size(), -1);
        for (int axis = 0; axis < std::ssize(*access.axes); ++axis) {
          if ((*access.axes)[axis] >= 0) inverse[(*access.axes)[axis]] = axis;
        }
        spread = tile(*access.tile).spread->picked(inverse);
      }
      for (const Access& access : site.accesses) {
        if (spread && access.axes) give(*access.tile, access.wanted_by(*spread));
      }
      if (site.first_operand && is_fragment(site.op->operands[ir::gemm_a]))
        give(site.op->operands[ir::gemm_a], *site.first_operand);
    }
  }

  // The elements that a thread can move at once.
  std::int64_t run_of(const Op& op) {
    if (op.code != OpCode::copy) return op.code == OpCode::decode ? 8 : 1;
    if (op.operands.size() > ir::copy_window) return *library_.builder.known_integer(op.operands[ir::copy_chunk]);
    return 16 / kernel_->type(op.operands[is_fragment(op.operands[0]) ? 1 : 0]).size();
  }

  // Short runs are better than threads that hold copies.
  Spread in_rows(const Site& site) {
    const auto per_thread =
        std::bit_floor<std::uint64_t>(std::max<std::int64_t>(domain(site).count() / kernel_->threads, 1));
    const std::int64_t run = run_of(*site.op);
    return Spread::blocked(domain(site).shape, kernel_->threads,
                           site.accesses.empty() ? run : std::min<std::int64_t>(run, per_thread));
  }

  // For a transpose from registers to registers. A thread with a whole square has runs along both axes.
  std::optional<Spread> in_squares(const Site& site) {
    const Shape& shape = domain(site).shape;
    const auto has_axes = [&](const std::vector<int>& axes) {
      return std::ranges::count(site.accesses, axes, &Access::axes) > 0;
    };
    const std::int64_t threads = kernel_->threads;
    if (!has_axes({0, 1}) || !has_axes({1, 0}) || !is_power_of_two(domain(site).count() * threads)) return std::nullopt;
    std::int64_t side =
        std::min<std::int64_t>(16 / kernel_->type(*site.accesses[0].tile).size(), std::ranges::min(shape));
    while (side > 0 && side * side * threads > domain(site).count()) side /= 2;
    if (side < 2) return std::nullopt;
    const auto [down, across] = std::pair(shape[0] / side, shape[1] / side);
    const std::int64_t first = std::min({across, threads, std::int64_t{8}});
    const std::int64_t second = std::min(down, threads / first);
    const std::int64_t third = threads / first / second;
    return Spread({{{side}, {second, first}, {down / second}},
                   {{side}, {first, 1}, {third, first * second}, {across / first / third}}});
  }

  const Spread& spread_of(Value fragment) {
    ir::Tile& held = tile(fragment);
    if (!held.spread) held.spread = Spread::blocked(held.shape, kernel_->threads, 1);
    if (held.spread->local_count() <= most_per_thread) return *held.spread;
    throw compile_error(uses_.definition(fragment)->where,
                        text("a tile of shape {} puts {} elements in each of {} threads, but the most is {}; use more "
                             "threads or a smaller tile",
                             bracketed(held.shape), held.spread->local_count(), kernel_->threads, most_per_thread));
  }

  void copy(Value source, Value target) {
    insertions_.builder.copy(source, target);
    kernel_->tiles.back().spread = tile(is_fragment(source) ? source : target).spread;
  }

  // A tile that holds the fragment's elements while the operation runs.
  Value stand_in(const Op& op, Value fragment, bool writes, const std::optional<Spread>& spread = {}) {
    const ir::Type type = kernel_->type(fragment);
    const Shape shape = tile(fragment).shape;
    const bool reads = op.code != OpCode::reduce || !writes;
    Value shared;
    Value result;
    insertions_.before(op, [&] {
      shared = insertions_.builder.allocate(type.in(ir::Space::shared),
                                            ir::Tile{.shape = shape, .span = span_for(shape, type)});
      kernel_->values[shared.id].name = kernel_->info(fragment).name;
      result = spread ? insertions_.builder.allocate(type, ir::Tile{shape, spread}) : shared;
      if (reads) copy(fragment, shared);
      if (reads && spread) copy(shared, result);
    });
    insertions_.after(op, [&] {
      if (writes && spread) copy(result, shared);
      if (writes) copy(shared, fragment);
    });
    return result;
  }

  [[nodiscard]] bool is_set_in(const Op& loop, Value fragment) const {
    return std::ranges::any_of(uses_.users(fragment), [&](const Op* user) {
      return user->code != OpCode::gemm ? uses_.child_of(&loop, *user) != nullptr
                                        : user->operands[ir::gemm_accumulator] == fragment;
    });
  }

  // Where threads hold copies, only one runs a loop that has effects; the others would miss what it writes.
  void settle(Site& site) {
    const Op& op = *site.op;
    const Spread spread = *domain(site).spread;
    const bool some_idle = op.code == OpCode::parallel && spread.distinct_threads() < kernel_->threads &&
                           has(op.regions[0], [&](const Op& inner) { return must_run_once(*kernel_, inner); });
    std::map<Value, bool> writes;
    std::set<Value> elsewhere;
    for (const Access& access : site.accesses) {
      writes[*access.tile] |= access.writes;
      const Spread& actual = spread_of(*access.tile);
      const bool all_write = op.code != OpCode::parallel || (covers(site, access) && !some_idle);
      if (!access.axes || actual != access.wanted_by(spread) || (access.writes && !all_write))
        elsewhere.insert(*access.tile);
    }
    for (const Value fragment : elsewhere) {
      std::optional<Value> other;
      for (const Access& access : site.accesses) {
        if (*access.tile != fragment) continue;
        const bool in_registers = op.code != OpCode::parallel;
        if (!other)
          other = stand_in(op, fragment, writes[fragment],
                           in_registers ? std::optional(access.wanted_by(spread)) : std::nullopt);
        *access.tile = *other;
      }
    }
    if (op.code == OpCode::parallel)
      walk(site.op->regions[0], [&](const Op& inner) {
        if (inner.code == OpCode::element) kernel_->values[inner.result->id].type = kernel_->type(inner.operands[0]);
      });
    if (op.code != OpCode::gemm) return;
    Value& a = site.op->operands[ir::gemm_a];
    if (!is_fragment(a)) return;
    if (site.keeper != nullptr || site.first_operand != spread_of(a))
      a = stand_in(site.keeper != nullptr && !is_set_in(*site.keeper, a) ? *site.keeper : op, a, false);
  }

  ir::Kernel* kernel_;
  Uses uses_;
  lang::Elaborator library_;
  Insertions insertions_;
  std::vector<Site> sites_;
  std::map<Value, std::vector<int>> sites_of_;
  std::priority_queue<std::pair<std::int64_t, int>> waiting_;  // (elements, -site)
};

}  // namespace

void infer_layouts(ir::Kernel& kernel, const Target& target) {
  if (target.family != Family::cpu) Inference(kernel, target).run();
  for (ir::Tile& tile : kernel.tiles) {
    if (!tile.spread && target.family == Family::cpu) tile.spread = Spread::blocked(tile.shape, 1, 1);
  }
}

}  // namespace bitlathe::passes
