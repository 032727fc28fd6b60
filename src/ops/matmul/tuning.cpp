#include "ops/matmul/tuning.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <sstream>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "ops/matmul/requests.hpp"
#include "runtime/cache.hpp"

namespace bitlathe {
namespace {

constexpr std::string_view heading = "bitlathe tuning table 1";
constexpr std::size_t largest_table = 64 << 20;

void read_table(const std::string& name, std::string_view content, TuningTable& table) {
  std::istringstream lines(make_source(name, content)->text);
  bool headed = false;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    std::istringstream stream(normalized(line));
    const std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
    if (words.empty()) continue;
    if (!std::exchange(headed, true)) {
      if (join(words, " ") != heading) throw value_error("{} does not start with '{}'", name, heading);
      continue;
    }
    GpuPlan plan;
    std::istringstream numbers(words.size() == 15 ? join(std::span(words).subspan(6), " ") : "");
    numbers >> plan.kernel >> plan.tokens >> plan.warps_n >> plan.warps_k >> plan.row_tiles >> plan.split >>
        plan.stages >> plan.resident >> plan.warp_k_tiles;
    if (!numbers) throw value_error("{}:{}: an entry is a card, a kind of format and 13 numbers", name, number);
    table[join(std::span(words).first(6), " ")] = plan;
  }
}

TuningTable table_with(const std::optional<std::filesystem::path>& path) {
  TuningTable table;
  read_table("the library's table", shipped_table(), table);
  if (path) read_table(*path, read_file(*path, largest_table), table);
  return table;
}

TuningTable all_entries() try {
  return table_with(exists(users_table()) ? std::optional(users_table()) : std::nullopt);
} catch (const std::exception& error) {  // a table only ever saves time
  log(error.what());
  return table_with(std::nullopt);
}

}  // namespace

std::string tuning_key(const Device::Facts& facts, const std::string& problem) {
  std::string card = normalized(facts.model);
  std::ranges::replace(card, ' ', '-');
  return text("{} {}", card, problem);
}

std::string problem_key(const PackedWeight& weight, int segment) {
  const Format& format = weight.scheme.format;
  const std::string kind =
      weight.packing.grid != nullptr
          ? std::string(weight.packing.grid->name)
          : text("{}{}", decoder_of(format, weight.magnitudes.finite, DType::float16), format.bits);
  return text("{} {} {} {} {}", kind, std::min(weight.packing.span, weight.packing.tile_columns), weight.rows(),
              weight.scheme.columns, segment);
}

std::string to_string(const GpuPlan& plan) {
  return text("{} {} {} {} {} {} {} {} {}", plan.kernel, plan.tokens, plan.warps_n, plan.warps_k, plan.row_tiles,
              plan.split, plan.stages, plan.resident, plan.warp_k_tiles);
}

TuningTable plans_for_any_card(const std::optional<std::filesystem::path>& path) {
  const auto problem_in = [](const std::string& key) { return key.substr(key.find(' ') + 1); };
  TuningTable users;
  if (path) read_table(*path, read_file(*path, largest_table), users);
  TuningTable plans;
  for (const auto& [key, plan] : users) {
    if (plans.try_emplace(problem_in(key), plan).first->second != plan) {
      throw value_error(
          "'{}' has plans of several cards for '{}'; make a bundle with each card's table, and merge them",
          path->string(), problem_in(key));
    }
  }
  for (const auto& [key, plan] : table_with(std::nullopt)) plans.try_emplace(problem_in(key), plan);
  return plans;
}

std::optional<GpuPlan> tuned_plan(const std::string& key) {
  static const TuningTable table = all_entries();
  auto found = table.find(key);
  // An H200 is an H100 with faster memory.
  if (constexpr std::string_view h200 = "nvidia-h200 "; found == table.end() && key.starts_with(h200))
    found = table.find("nvidia-h100-80gb-hbm3 " + key.substr(h200.size()));
  return found != table.end() ? std::optional(found->second) : std::nullopt;
}

std::filesystem::path users_table() {
  const std::optional<std::filesystem::path> folder = cache_folder();
  if (!folder) throw system_error("there is no folder for a tuning table; set BITLATHE_CACHE_DIR");
  return *folder / "tuning.txt";
}

void store_plans(const std::filesystem::path& path, const TuningTable& entries) {
  const std::filesystem::path folder = absolute(path).parent_path();
  create_private_folder(folder);
  const Descriptor lock(open(folder.c_str(), O_RDONLY | O_CLOEXEC));  // two tuners must not lose each other's entries
  flock(lock.get(), LOCK_EX);
  TuningTable table;
  if (exists(path)) read_table(path, read_file(path, largest_table), table);
  for (const auto& [key, plan] : entries) table[key] = plan;
  write_file_atomically(path, text("{}\n{}\n", heading, join(table, "\n", [](const auto& entry) {
                                     return entry.first + "\t" + to_string(entry.second);
                                   })));
}

}  // namespace bitlathe
