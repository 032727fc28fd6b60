// Plans that were measured to be best. A table is text: a line with its format's version, then a line for each entry:
//
//   card  bits  span  N  K  segment  <TAB>  the plan's eight numbers
//
// One table comes with the library. The user's own, in the cache folder, overrides it.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "ops/matmul/gpu_plan.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {

using TuningTable = std::map<std::string, GpuPlan>;

std::string tuning_key(const Device::Facts& facts, const std::string& problem);
std::string problem_key(const PackedWeight& weight, int segment);  // the same without the card
std::string to_string(const GpuPlan& plan);

// The library's plans under those at `path`, by `problem_key`. Throws if two cards there differ on a problem.
TuningTable plans_for_any_card(const std::optional<std::filesystem::path>& path);

// From the tables as they were when this was first called.
std::optional<GpuPlan> tuned_plan(const std::string& key);

std::filesystem::path users_table();

// Adds entries to the table at `path`. One that cannot be read is left as it is, with an error.
void store_plans(const std::filesystem::path& path, const TuningTable& entries);

std::string_view shipped_table();

}  // namespace bitlathe
