#include "checkpoints/settings.hpp"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/input_file.hpp"

namespace bitlathe::checkpoints {
namespace {

using Json = nlohmann::json;

constexpr std::size_t max_size = 100'000'000;  // as safetensors has it
constexpr int max_json_depth = 100;
constexpr int max_values = 2'000'000;

// Checks the limits before the text takes memory or stack. Python writes Infinity and NaN, which JSON lacks; they
// become the objects that transformers writes for them.
std::string strict(std::string_view json, std::string_view origin) {
  Settings::check_size(json.size(), origin);
  int depth = 0;
  int values = 0;
  bool in_string = false;
  std::string result;
  std::size_t copied = 0;
  for (std::size_t i = 0; i < json.size(); ++i) {
    const char letter = json[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (i < copied || letter != word[0] || !json.substr(i).starts_with(word) || ++values > max_values) continue;
      result += text(R"({}{{"__float__":"{}"}})", json.substr(copied, i - copied), word);
      copied = i + word.size();
    }
    const bool opens = letter == '[' || letter == '{';
    if (letter == ']' || letter == '}') --depth;
    if (opens && ++depth > max_json_depth) throw value_error("{} is nested more than {} deep", origin, max_json_depth);
    if ((opens || letter == ',') && ++values > max_values)
      throw value_error("{} has more than {} values", origin, max_values);
  }
  return result.append(json.substr(copied));
}

}  // namespace

Settings::Settings(Json root, std::string origin)
    : value_(std::make_shared<const Json>(std::move(root))), origin_(std::move(origin)) {}

Settings Settings::parse(std::string_view json, std::string origin) {
  Json root;
  try {
    root = Json::parse(strict(json, origin));
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    throw value_error("{} is not JSON in UTF-8: {}", origin, cause.substr(cause.find(' ') + 1, 300));
  }
  if (!root.is_object()) throw value_error("{} must be a JSON object, not {}", origin, root.type_name());
  return {std::move(root), std::move(origin)};
}

void Settings::check_size(std::uint64_t size, std::string_view origin) {
  if (size > max_size) throw value_error("{} has {} bytes, but the limit is {}", origin, size, max_size);
}

Settings Settings::read(const std::filesystem::path& path) {
  const InputFile file(path);
  const std::string origin = text("'{}'", path.string());
  check_size(file.size(), origin);
  return parse(file.head(file.size()), origin);
}

Settings Settings::read_if_there(const std::filesystem::path& path) { return is_there(path) ? read(path) : Settings(); }

Settings Settings::child(const Json* value, std::string key) const {
  Settings result;
  if (value != nullptr && !value->is_null()) result.value_ = {value_, value};
  result.origin_ = origin_;
  result.place_ = (place_.empty() ? "" : place_ + ".") + key.substr(0, 200);
  result.key_ = std::move(key);
  return result;
}

Settings Settings::operator[](std::string_view key) const {
  if (value_ && !value_->is_object()) throw refusal("it must be an object");
  return child(value_ && value_->contains(key) ? &value_->at(key) : nullptr, std::string(key));
}

std::vector<Settings> Settings::items() const {
  std::vector<Settings> all;
  if (!value_) return all;
  if (!value_->is_structured()) throw refusal("it must be an object or a list");
  if (value_->size() > max_values / 4) throw refusal(text("it may have at most {} entries", max_values / 4));
  for (const auto& item : value_->items()) all.push_back(child(&item.value(), item.key()));
  return all;
}

std::int64_t Settings::integer() const {
  const bool is_huge = json().is_number_unsigned() &&
                       json().get<std::uint64_t>() > std::uint64_t{std::numeric_limits<std::int64_t>::max()};
  if (!json().is_number_integer() || is_huge) throw refusal("it must be a whole number below 2^63");
  return json().get<std::int64_t>();
}

Shape Settings::integers() const {
  if (!json().is_array() || json().size() > 32) throw refusal("it must be a list of up to 32 whole numbers");
  Shape numbers;
  for (const Settings& item : items()) numbers.push_back(item.integer());
  return numbers;
}

double Settings::number() const {
  if (!json().is_number()) throw refusal("it must be a number");
  return json().get<double>();
}

bool Settings::flag(bool if_absent) const {
  if (value_ && !value_->is_boolean()) throw refusal("it must be true or false");
  return value_ ? value_->get<bool>() : if_absent;
}

bool Settings::is_object() const { return json().is_object(); }
bool Settings::is_string() const { return json().is_string(); }

std::string Settings::string() const {
  if (!json().is_string()) throw refusal("it must be a string");
  return json().get<std::string>();
}

std::string Settings::word(std::string_view if_absent) const { return normalized(value_ ? string() : if_absent); }

std::string Settings::one_of(std::initializer_list<std::string_view> supported, std::string_view if_absent) const {
  std::string given = word(if_absent);
  if (std::ranges::count(supported, given) > 0) return given;
  throw refusal("bitlathe supports only " + join(supported, ", ", std::identity()));
}

const Json& Settings::json() const {
  static const Json absent;
  return value_ ? *value_ : absent;
}

std::string Settings::text_form() const { return json().dump(-1, ' ', false, Json::error_handler_t::replace); }

Settings Settings::with_value(Json value) const {
  Settings result = *this;
  result.value_ = std::make_shared<const Json>(std::move(value));
  return result;
}

std::string Settings::description() const {
  const std::string shown = value_ ? text_form() : "missing";
  return text("{} in {} is {}{}", place_, origin_, shown.substr(0, 80), shown.size() > 80 ? "..." : "");
}

Error Settings::refusal(std::string_view reason) const { return value_error("{}, but {}", description(), reason); }

}  // namespace bitlathe::checkpoints
