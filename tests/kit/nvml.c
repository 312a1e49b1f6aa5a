/* A test double of libnvidia-ml.so.1. Its cards are folders of small files under $NVML_DOUBLE,
 * which tests/kit/nvml.py writes, and which every call reads anew. */
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, TIMEOUT = 10, OTHER_VERSION = 25 };
enum { XID_EVENT = 8, LAYOUT_EVENT = 0x100, RECOVERY_FIELD = 230, MAX_CARDS = 64 };

/* Or a MIG instance, whose files are called mig0/uuid and so on in its card's folder. */
typedef struct { int folder, node; char prefix[16]; } Card;
typedef struct { Card *card; size_t heard; } EventSet;
typedef struct { Card *card; uint64_t type, data; uint32_t gpu_instance, compute_instance; } Event;
typedef struct { char legacy[16]; uint32_t domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { uint32_t id, scope; int64_t time, latency; uint32_t type, status; uint64_t value; } Field;

typedef struct { uint32_t version; uint8_t uuid[16]; uint32_t status, clique; uint8_t state; uint32_t mask; uint8_t summary; } Fabric;
typedef struct { uint32_t version; uint64_t counts[11]; uint32_t exceeded; } Sram;
typedef struct { uint32_t engines[6], slices, compute_slices; uint64_t mib; } Attributes;

static Card cards[MAX_CARDS], instances[MAX_CARDS][7];
static unsigned count, users;

/* A file's first line, or "" when it is missing. It lasts until the next call. */
static const char *text(const char *format, ...) {
    static char data[1 << 16];
    char name[128], path[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_DOUBLE"), name);
    FILE *file = fopen(path, "r");
    data[file ? fread(data, 1, sizeof data - 1, file) : 0] = 0;
    if (file) fclose(file);
    data[strcspn(data, "\n")] = 0;
    return data;
}

static const char *of(Card *card, const char *name) {
    return text("%d/%s%s", card->folder, card->prefix, name);
}

/* As the driver does, it keeps the card's node open until NVML is shut down. */
static void attach(Card *card) {
    if (!card->node) card->node = open(of(card, "node"), O_RDONLY);
}

/* A card's `hang` names the calls that block, by a part of their name; its `error` fails all.
 * Its `refuse`, such as "4 GetMigMode", fails only the calls with that in their name. */
static int enter(Card *card, const char *call) {
    if (!users) return UNINITIALIZED;
    const char *hang = of(card, "hang");
    if (*hang && strstr(call, hang))
        for (;;) pause();
    int code;
    char refused[64];
    if (sscanf(of(card, "refuse"), "%d %63s", &code, refused) == 2 && strstr(call, refused)) return code;
    return atoi(of(card, "error"));
}
#define ENTER(card) do { int error = enter(card, __func__); if (error) return error; } while (0)
/* A card without the file lacks the feature. */
#define NUMBER(card, name, out) do { \
    ENTER(card); \
    const char *value = of(card, name); \
    if (!*value) return NOT_SUPPORTED; \
    out = strtoull(value, NULL, 10); \
} while (0)

const char *nvmlErrorString(int error) { return error == OK ? "Success" : "Failure"; }

/* As in NVML, the cards and their indices are fixed for as long as it stays open. */
int nvmlInitWithFlags(unsigned flags) {
    int error = atoi(text("error")), used;
    if (error || users++) return error;
    const char *order = text("order");
    for (count = 0; count < MAX_CARDS && sscanf(order, "%d%n", &cards[count].folder, &used) == 1; count++)
        order += used;
    usleep(atof(text("slow")) * 1e6);
    for (unsigned index = 0; *text("attach_all") && index < count; index++) attach(&cards[index]);
    return OK;
}

int nvmlShutdown(void) {
    if (!users) return UNINITIALIZED;
    if (--users) return OK;
    for (Card *card = cards; card < cards + count; card->node = 0, card++)
        if (card->node > 0) close(card->node);
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *out) { return users ? (*out = count, OK) : UNINITIALIZED; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **out) {
    if (index >= count) return INVALID_ARGUMENT;
    ENTER(*out = &cards[index]);
    return OK;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, Card **out) {
    for (unsigned index = 0; index < count; index++)
        if (!strcmp(of(&cards[index], "address"), address)) {
            ENTER(*out = &cards[index]);
            attach(*out);
            return OK;
        }
    return NOT_FOUND;
}

int nvmlDeviceGetIndex(Card *card, unsigned *out) { ENTER(card); *out = card - cards; return OK; }

int nvmlDeviceGetUUID(Card *card, char *out, unsigned size) {
    ENTER(card);
    snprintf(out, size, "%s", of(card, "uuid"));
    return OK;
}

int nvmlDeviceGetName(Card *card, char *out, unsigned size) {
    ENTER(card);
    snprintf(out, size, "%s", of(card, "model"));
    return OK;
}

int nvmlDeviceGetPciInfo_v3(Card *card, Pci *out) {
    ENTER(card);
    sscanf(of(card, "address"), "%x:%x:%x", &out->domain, &out->bus, &out->device);
    return OK;
}

/* A card's `link0`, `link1` and so on hold the far end's address, "untold" or "down". */
int nvmlDeviceGetNvLinkState(Card *card, unsigned link, unsigned *up) {
    ENTER(card);
    const char *peer = text("%d/link%u", card->folder, link);
    *up = !!strcmp(peer, "down");
    return *peer ? OK : link ? INVALID_ARGUMENT : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Card *card, unsigned link, Pci *out) {
    ENTER(card);
    const char *peer = text("%d/link%u", card->folder, link);
    return sscanf(peer, "%x:%x:%x", &out->domain, &out->bus, &out->device) == 3 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Card *card, unsigned link, unsigned *out) {
    NUMBER(card, "far_end_type", *out);
    return OK;
}

/* Either card's `p2p` can stand in the way. Only NVLink's status is known. */
int nvmlDeviceGetP2PStatus(Card *card, Card *other, unsigned kind, unsigned *out) {
    ENTER(card);
    ENTER(other);
    *out = atoi(of(card, "p2p"));
    if (!*out) *out = atoi(of(other, "p2p"));
    return kind == 2 ? OK : NOT_SUPPORTED;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    snprintf(out, size, "%s", text("driver_version"));
    return users ? OK : UNINITIALIZED;
}

int nvmlSystemGetCudaDriverVersion(int *out) { *out = atoi(text("cuda_version")); return users ? OK : UNINITIALIZED; }

int nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor) {
    ENTER(card);
    return sscanf(of(card, "compute"), "%d.%d", major, minor) == 2 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMinorNumber(Card *card, unsigned *out) { NUMBER(card, "minor", *out); return OK; }

int nvmlDeviceGetMemoryInfo(Card *card, uint64_t *total) { NUMBER(card, "bytes", *total); return OK; }

int nvmlDeviceGetMigMode(Card *card, unsigned *current, unsigned *pending) {
    NUMBER(card, "mig", *current = *pending);
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Card *card, unsigned *out) { NUMBER(card, "mig_slots", *out); return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Card *card, unsigned index, Card **out) {
    ENTER(card);
    *out = &instances[card - cards][index];
    (*out)->folder = card->folder;
    snprintf((*out)->prefix, sizeof card->prefix, "mig%u/", index);
    return *of(*out, "uuid") ? OK : NOT_FOUND;
}

int nvmlDeviceGetAttributes_v2(Card *card, Attributes *out) {
    NUMBER(card, "slices", out->slices);
    NUMBER(card, "compute_slices", out->compute_slices);
    NUMBER(card, "mib", out->mib);
    out->engines[5] = atoi(of(card, "flow_engines"));
    return OK;
}

#define GETTER(call, type, name) int call(Card *card, type *out) { NUMBER(card, name, *out); return OK; }
GETTER(nvmlDeviceGetGpuInstanceId, unsigned, "gpu_instance")
GETTER(nvmlDeviceGetComputeInstanceId, unsigned, "compute_instance")
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, "width")
GETTER(nvmlDeviceGetMaxPcieLinkWidth, unsigned, "max_width")
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, uint64_t, "slowed_by")
GETTER(nvmlDeviceGetPowerUsage, unsigned, "milliwatts")
GETTER(nvmlDeviceGetUtilizationRates, unsigned, "busy")

int nvmlDeviceGetTemperature(Card *card, unsigned sensor, unsigned *out) { NUMBER(card, "celsius", *out); return OK; }

int nvmlDeviceGetEccMode(Card *card, unsigned *now, unsigned *next) { NUMBER(card, "ecc_mode", *now = *next); return OK; }

int nvmlDeviceGetSramEccErrorStatus(Card *card, Sram *out) { NUMBER(card, "sram_worn", out->exceeded); return OK; }

int nvmlDeviceGetNvLinkErrorCounter(Card *card, unsigned link, unsigned kind, uint64_t *out) {
    NUMBER(card, link || kind ? "none" : "link_errors", *out);
    return OK;
}

/* `fabric` holds the state, status, mask and summary. A driver that is too old has no summary.
 * `clique` holds a byte of which the cluster's UUID is made, and the clique's ID. */
int nvmlDeviceGetGpuFabricInfoV(Card *card, Fabric *out) {
    ENTER(card);
    uint8_t summary;
    int values = sscanf(of(card, "fabric"), "%hhu %u %u %hhu", &out->state, &out->status, &out->mask, &summary);
    if (values < 3) return NOT_SUPPORTED;
    if (sscanf(of(card, "clique"), "%hhx %u", out->uuid, &out->clique) == 2) memset(out->uuid, *out->uuid, 16);
    if (out->version >> 24 < 3) return OK;
    return values == 4 ? (out->summary = summary, OK) : OTHER_VERSION;
}

int nvmlDeviceGetTotalEccErrors(Card *card, unsigned uncorrected, unsigned aggregate, uint64_t *out) {
    NUMBER(card, !uncorrected ? "ecc_corrected" : aggregate ? "ecc_lifetime" : "ecc", *out);
    return OK;
}

int nvmlDeviceGetRemappedRows(Card *card, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    NUMBER(card, "remap_pending", *pending);
    NUMBER(card, "remap_failed", *failed);
    return OK;
}

int nvmlDeviceGetFieldValues(Card *card, int fields, Field *out) {
    ENTER(card);
    for (; fields--; out++) {
        const char *value = out->id == RECOVERY_FIELD ? of(card, "recovery") : "";
        out->status = *value ? OK : NOT_SUPPORTED;
        out->value = atoi(value);
    }
    return OK;
}

int nvmlEventSetCreate(EventSet **out) { *out = calloc(1, sizeof **out); return OK; }

int nvmlEventSetFree(EventSet *set) { free(set); return OK; }

/* `xids` is a log: "79", or "94@1" for GPU instance 1, or "0" for a new layout. As in NVML, what came before the registration is not delivered. */
int nvmlDeviceRegisterEvents(Card *card, uint64_t types, EventSet *set) {
    ENTER(card);
    if (!(types & XID_EVENT) || *of(card, "no_events")) return NOT_SUPPORTED;
    *set = (EventSet){card, strlen(of(card, "xids"))};
    return OK;
}

int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned milliseconds) {
    for (unsigned waited = 0;; waited += 20) {
        int xid, used;
        unsigned instance = UINT32_MAX;
        if (set->card && sscanf(of(set->card, "xids") + set->heard, "%d%n", &xid, &used) == 1) {
            set->heard += used;
            if (sscanf(of(set->card, "xids") + set->heard, "@%u%n", &instance, &used) == 1) set->heard += used;
            *out = (Event){set->card, xid ? XID_EVENT : LAYOUT_EVENT, xid, instance, UINT32_MAX};
            return OK;
        }
        if (waited >= milliseconds) return TIMEOUT;
        usleep(20000);
    }
}
