// Keeps access tokens and passwords out of messages. The log, its events and in_quotes() pass text through here.
#pragma once

#include <string>
#include <string_view>

namespace shardfit {

// From now on redacted() hides this text too, unless it is so short that it may be an ordinary word.
void hide_from_messages(std::string_view secret);

// With *** in place of those texts, of the tokens in the hubs' environment variables, of whatever has the form of a
// hub's token, and of the credentials in a URL.
std::string redacted(std::string_view text);

}  // namespace shardfit
