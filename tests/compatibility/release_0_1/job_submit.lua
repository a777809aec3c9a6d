-- Holds the GPU jobs of the partitions below, so that gpuplan can start them. See docs/slurm.md.

-- Exactly the queues that have `apply: true`.
local PARTITIONS = { planned = true }
-- The user that gpuplan runs Slurm's commands as: `id -u gpuplan`.
local PLANNER_UID = 4003

local function is_planned(partitions)
  for name in string.gmatch(partitions or "", "[^,]+") do
    if PARTITIONS[name] then return true end
  end
  return false
end

local function default_partition(part_list)
  for name, partition in pairs(part_list) do
    if partition.flag_default == 1 then return name end
  end
end

local function wants_gpus(job)
  for _, field in ipairs({ "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }) do
    for entry in string.gmatch(job[field] or "", "[^,]+") do
      if (entry .. ":"):find("%f[%w]gpu[:=]") and not entry:find("[:=]0$") then return true end
    end
  end
  return false
end

-- gpuplan cannot start the parts of a heterogeneous job together, so Slurm schedules those.
local function is_heterogeneous(job)
  return job.het_job_offset ~= nil and job.het_job_offset ~= slurm.NO_VAL
end

local function has_mark(comment)
  return (comment or ""):find("#gpuplan:", 1, true) ~= nil
end

local function refuse(why)
  slurm.log_user(why)
  return slurm.ESLURM_ACCESS_DENIED
end

function slurm_job_submit(job_desc, part_list, submit_uid)
  if has_mark(job_desc.comment) then return refuse("a comment may not hold #gpuplan:") end
  local partitions = job_desc.partition or default_partition(part_list)
  if is_planned(partitions) and wants_gpus(job_desc) and not is_heterogeneous(job_desc) then
    job_desc.priority = 0
  end
  return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
  if modify_uid == 0 or modify_uid == PLANNER_UID then return slurm.SUCCESS end
  if has_mark(job_desc.comment) or (job_desc.comment ~= nil and has_mark(job_rec.comment)) then
    return refuse("gpuplan keeps a note in this job's comment")
  end
  local steers = job_desc.priority ~= slurm.NO_VAL or job_desc.partition ~= nil or job_desc.req_nodes ~= nil
  if is_planned(job_desc.partition) or (is_planned(job_rec.partition) and steers) then
    return refuse("gpuplan starts the jobs of this partition")
  end
  return slurm.SUCCESS
end
