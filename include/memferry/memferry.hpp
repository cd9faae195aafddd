/// All of memferry's C++ interface.
#pragma once

#include "memferry/base/error.hpp"
#include "memferry/base/profile.hpp"
#include "memferry/base/size.hpp"
#include "memferry/base/trace.hpp"
#include "memferry/cache/cache.hpp"
#include "memferry/cache/fetch.hpp"
#include "memferry/cache/stream.hpp"
#include "memferry/flow/channel.hpp"
#include "memferry/memory/arena.hpp"
#include "memferry/memory/buffer.hpp"
#include "memferry/memory/mapping.hpp"
#include "memferry/memory/place_guard.hpp"
#include "memferry/memory/where.hpp"
#include "memferry/move/dsa.hpp"
#include "memferry/move/mover.hpp"
#include "memferry/topology/machine.hpp"
