// The fields of a row as people write them: names in any case, numbers for text, lists inside a table's cell.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "rows/conversation.h"
#include "rows/texts.h"

namespace shardfit {

// A bad row that ms-swift only finds when it tokenises, so that the row still takes its place in the draws.
class UnusableRow : public BadRow {
 public:
  using BadRow::BadRow;
};

using Names = std::span<const std::string_view>;

// The member of that name, or else of that name in another case. Null pointer if there is none, or if `name` is empty.
const Json* find_field(const Json& row, std::string_view name);
const Json& field(const Json& row, std::string_view name);  // Null where find_field() finds none.
const Json& first_field(const Json& row, Names names);      // The first that is not null.
std::string_view first_name(const Json& row, Names names);  // Its name, or "".

void rename_fields(Json& row, const std::map<std::string, std::string>& old_to_new);

// Of the items in a list that stands for a text.
bool is_text_part(const Json& part);
bool is_media_part(const Json& part);

// These throw BadRow, which names the field.

void refuse_media(const Json& row);  // If the row, or the message, has a field for images, video or sound.

// The row's "chat_template_kwargs" and "documents" as one JSON object, or "".
std::string template_arguments_of(const Json& row);

// A string, a number, a boolean, or a list of parts such as {"type": "text", "text": ...}.
std::string as_text(const Json& value, std::string_view name);
std::string part_text(const Json& part, std::string_view name);
std::string required_text(const Json& row, std::string_view name);
std::string optional_text(const Json& row, std::string_view name);

// The field, or the list that it spells as text, which is then kept in `parsed`.
const Json& required_list(const Json& row, std::string_view name, Json& parsed);

// Appends the messages of a list of [prompt, answer] pairs, if the row has one.
void read_history(const Json& row, std::string_view name, std::vector<Message>& messages);

// Those of the two that are not empty, joined by a newline.
std::string joined_prompt(const Json& row, std::string_view first, std::string_view second);

}  // namespace shardfit
