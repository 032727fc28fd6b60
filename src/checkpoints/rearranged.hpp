// Entries with their rows or columns in another order. A quantized one stays in its file; an array is read at once.
#pragma once

#include "checkpoints/entry.hpp"

namespace bitlathe::checkpoints {

// For each row or column of the result, which of the given ones it is.
using Order = std::function<std::int64_t(std::int64_t)>;

// Each first checks that the axis has so many. An array may have any rank.
void move_rows(const std::string& name, Entry& entry, std::int64_t rows, const Order& order);
void move_columns(const std::string& name, Entry& entry, std::int64_t columns, const Order& order);

// The first `count` rows of a matrix of `rows`, and the rest. Both stay in the file.
std::array<Entry, 2> split_rows(const std::string& name, const Entry& entry, std::int64_t rows, std::int64_t count);

std::vector<float> floats_of(const std::string& name, const Entry& entry);  // of a vector
void map_floats(const std::string& name, Entry& entry, float (*function)(float));

}  // namespace bitlathe::checkpoints
